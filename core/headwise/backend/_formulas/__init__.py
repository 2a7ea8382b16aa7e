"""Every kernel as its plain formula, in the array API and without assignment to arrays."""

"""`python -m headwise`."""

from headwise._cli.main import main

if __name__ == "__main__":
    main()

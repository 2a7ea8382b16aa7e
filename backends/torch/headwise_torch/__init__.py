"""The torch backend of headwise. Use it with `device="torch"`, or with a torch device as in `"torch:cuda:1"`."""

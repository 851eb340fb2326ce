"""The reports of `ls`, `info`, `show`, `verify` and `diff`, as plain data. They need no trust."""

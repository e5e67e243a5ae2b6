"""What `load` checks before it trusts a GPU: its copies, its graphs, and each kernel that the model will run."""

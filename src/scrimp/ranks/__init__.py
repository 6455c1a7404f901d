"""Module paths that users' pickles name. The code is in `scrimp.distributed`."""

from scrimp.memory._estimates import stable_estimate

__all__ = ["stable_estimate"]

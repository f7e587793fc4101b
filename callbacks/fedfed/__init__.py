from .method import FedFed

__all__ = ["FedFed"]

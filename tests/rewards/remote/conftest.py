from tests.support.fake_servers import serve

__all__ = ["serve"]

from tests.search.color_scenes import color_scenes

__all__ = ["color_scenes"]

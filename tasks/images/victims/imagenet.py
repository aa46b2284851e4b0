"""ImageNet's classes, as pretrained models number them."""

import functools


@functools.cache
def imagenet_classes(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """Each class as its WordNet id and its synonyms, so that data may name it by either."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return tuple(f"{wnid} {info.label_name_to_description(wnid)}" for wnid in info.label_names())

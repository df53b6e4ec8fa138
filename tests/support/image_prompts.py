"""What a frontend makes of chat requests with images, with no cluster, and what transformers makes of them."""

import asyncio
import io
import json

import PIL.Image

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Limits
from kvrelay.frontend.api.openai.chat import ChatBody
from kvrelay.frontend.ignored_fields import Ignored
from kvrelay.frontend.preprocessing.preprocessing_pool import PreprocessingPool
from kvrelay.frontend.preprocessing.served_model import ServedModel
from tests.support.pictures import data_url
from tests.support.vision_models import VISION_FAMILIES, save_processor


def save_without_weights(folder, name):
    """All that a frontend and the simulated engine read of a family's checkpoint."""
    family, ids = VISION_FAMILIES[name], save_processor(folder, name)
    outer = {key: ids.get(value, value) for key, value in family.outer.items()}
    text = {"vocab_size": len(ids), "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps({"model_type": family.model_type, "text_config": text} | outer))
    return folder


def turn(role, *parts, **fields):
    """Each part is a text, or a picture's file."""
    return {"role": role, "content": list(parts), **fields}


def _with_parts(messages, image_part):
    def part_for(it):
        return {"type": "text", "text": it} if isinstance(it, str) else image_part(it) if isinstance(it, bytes) else it

    return [m | {"content": list(map(part_for, m["content"]))} if type(m["content"]) is list else m for m in messages]


def as_chat(messages):
    return _with_parts(messages, lambda file: {"type": "image_url", "image_url": {"url": data_url(file)}})


def stock_ids(processor, messages, **variables):
    messages = _with_parts(messages, lambda file: {"type": "image", "image": PIL.Image.open(io.BytesIO(file))})
    return processor.apply_chat_template(messages, tokenize=True, add_generation_prompt=True, **variables)[0]


class ImagePrompts:
    def __init__(self, folder, **flags):
        self.model = ServedModel(ServeConfig(model=str(folder), **flags), Checkpoint.from_folder(folder), folder)
        self._pool = PreprocessingPool(inline=True)

    def child(self, messages, context=100_000, wants_marks=False, **body):
        """It leaves what was ignored in `ignored`."""
        limits = Limits(context, self.model.tokenizer.size, takes_images=True, wants_resume_marks=wants_marks)
        ignored, raw = Ignored(strict=False), json.dumps({"messages": as_chat(messages)} | body).encode()

        def work(parsed):
            return ignored.collect(
                lambda request: self.model.preprocessor.preprocess(request, limits), parsed.to_request()
            )

        children = asyncio.run(self._pool.preprocess(raw, ChatBody.parse, work))
        self.ignored = list(ignored.names)
        return children[0]

    def text(self, child, names):
        """Its prompt, with each image's tokens as the name that `names` has for its file."""
        pieces, done = [], 0
        for image in child.images:
            pieces += [self.model.tokenizer.decode(child.prompt[done : image.start]), f"({names[image.data]})"]
            done = image.end
        return "".join([*pieces, self.model.tokenizer.decode(child.prompt[done:])])

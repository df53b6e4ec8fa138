"""Chooses the images that the model is shown. Each of the others is refused or becomes a note."""

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.images.layouts import ImageLayout
from kvrelay.core.process.cancellation import stop_if_cancelled
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest, ImageMarker
from kvrelay.frontend.ignored_fields import note_ignored, note_unknown
from kvrelay.frontend.preprocessing.images.checks import FileChecker, ImageFile
from kvrelay.frontend.preprocessing.images.pending import ImagesPendingError, PendingImages, kept_files
from kvrelay.frontend.preprocessing.images.sources import file_in, is_url
from kvrelay.frontend.preprocessing.images.tokens import PromptImages
from kvrelay.frontend.prompt import media
from kvrelay.frontend.prompt.media import SentImage


class ImageSelector:
    def __init__(self, config: ServeConfig, layout: ImageLayout | None, tokenizer: Tokenizer) -> None:
        self._config = config
        self._layout = layout
        self._tokenizer = tokenizer
        self._checker = FileChecker(layout, config.max_image_pixels) if layout else None

    def select(self, chat: ChatRequest, salt: str, limits: Limits) -> PromptImages | None:
        """Leaves only text in the messages, with a tag for each image that it returns."""
        if not (parts := media.media_in(chat.messages)):
            return None
        sent: list[SentImage] = [part["image"] for part in parts if "image" in part]
        new = media.new_images(chat)
        if not (self._layout and self._checker and limits.takes_images and self._config.max_images):
            self._leave_out(chat, sent, new, limits.image_obstacle)
            return None
        files = self._files(self._candidates(sent, new), set(new), salt, self._checker)
        images, texts = PromptImages(self._layout, self._tokenizer), {}
        for image in sent:
            if (file := files.get(image)) and not file.fault:
                texts[image] = images.add(file, image.listed_as)
                _note_fields(image)
            else:
                is_too_old = file is None and self._may_be_read(image)
                texts[image] = media.CROWDED_OUT if is_too_old else media.UNREADABLE
                note_ignored(image.listed_as)
        chat.messages = media.as_text(chat.messages, texts)
        if not images:
            return None
        chat.image_marker = ImageMarker(self._layout.marker, self._layout.placeholder)
        return images

    def _leave_out(self, chat: ChatRequest, sent: list[SentImage], new: list[SentImage], obstacle: str) -> None:
        if new:  # After these words, Claude Code goes on without the image.
            cause = f"{self._config.model_name} does not support image input. {obstacle}"
            raise InvalidRequestError(cause.rstrip(), param="messages")
        for image in sent:
            note_ignored(image.listed_as)
        chat.messages = media.as_text(chat.messages, dict.fromkeys(sent, media.TEXT_ONLY))

    def _candidates(self, sent: list[SentImage], new: list[SentImage]) -> list[SentImage]:
        """The newest that the limit allows, the oldest of them first. No file is looked at."""
        if len(new) > (most := self._config.max_images):
            cause = f"The message has {len(new)} images, and the limit is {most} (--limit-mm-per-prompt image={most})."
            raise media.refusal(new[most].param, cause)
        for image in new:
            if image.fault:
                raise media.refusal(image.param, image.fault)
        is_new = set(new).__contains__
        older = [image for image in sent if not is_new(image) and self._may_be_read(image)]
        return (older + new)[-most:]

    def _may_be_read(self, image: SentImage) -> bool:
        return not image.fault and bool(self._config.allowed_media_domains or not is_url(image.source))

    def _files(
        self, images: list[SentImage], new: set[SentImage], salt: str, checker: FileChecker
    ) -> dict[SentImage, ImageFile]:
        """Every header is read before anything is fetched or decoded."""
        if not images:
            return {}
        kept = kept_files()
        for at, image in sorted(enumerate(images), key=lambda pair: pair[1] not in new):
            if at not in kept:
                kept[at] = _opened(image, image in new, salt, checker)
        files = {image: kept[at] for at, image in enumerate(images)}
        if pending := [file for file in files.values() if not file.is_settled]:
            config = self._config
            raise ImagesPendingError(PendingImages(pending, checker, config.media_domains, config.max_request_bytes))
        return files


def _opened(image: SentImage, is_new: bool, salt: str, checker: FileChecker) -> ImageFile:
    stop_if_cancelled()
    if is_url(image.source):
        return ImageFile(image.param, is_new, salt, url=image.source)
    file = ImageFile(image.param, is_new, salt)
    try:
        file.data = file_in(image.source)
    except ImageFileError as error:
        file.fail(str(error))
    else:
        checker.read_header(file)
    return file


def _note_fields(image: SentImage) -> None:
    for name in image.ignored:
        note_ignored(name)
    for name in image.unknown:
        note_unknown(name)

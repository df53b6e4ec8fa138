from kvrelay.core.protocol.block_hashes import BlockHasher, HashInputs
from kvrelay.core.protocol.wire import Image, Request, SamplingParams


def names(tokens, secret=b"s", salt=""):
    BlockHasher(secret, 2).extend(hashes := [], tokens, HashInputs(salt))
    return hashes


def test_a_name_covers_the_whole_prefix_the_salt_and_the_cluster():
    base = names([1, 2, 3, 4, 5])
    assert [len(name) for name in base] == [16, 16]
    assert names([1, 2, 9, 4])[0] == base[0]
    for other in (names([9, 2, 3, 4]), names([1, 2, 3, 4], salt="x"), names([1, 2, 3, 4], secret=b"t")):
        assert not set(other) & set(base)


def test_extending_gives_the_same_names_as_starting_over():
    BlockHasher(b"s", 2).extend(hashes := names([1, 2, 3]), [1, 2, 3, 4, 5, 6])
    assert hashes == names([1, 2, 3, 4, 5, 6])


def test_names_from_a_router_are_taken_only_if_they_are_ours():
    ours, tokens = BlockHasher(b"key", 4), list(range(17))
    for hasher, salt in [(ours, ""), (ours, "x"), (BlockHasher(b"key", 8), ""), (BlockHasher(b"other", 4), "")]:
        hasher.extend(made := [], tokens, HashInputs(salt))
        request = Request("", tokens, SamplingParams(1), block_hashes=b"".join(made))
        assert ours.unpack(request) == (made if (hasher, salt) == (ours, "") else [])


def test_a_hash_covers_each_image_from_its_first_block_on_however_it_is_computed():
    hasher, tokens = BlockHasher(b"key", 4), list(range(24))

    def hashes(*images, at_once=True):
        made, inputs = [], HashInputs(images=images)
        for length in [24] if at_once else range(25):
            hasher.extend(made, tokens[:length], inputs)
        return made

    def shared(first, second):
        return sum(a == b for a, b in zip(first, second, strict=True))

    cat, dog, owl = Image(b"cat", 8, 9), Image(b"dog", 10, 14), Image(b"owl", 10, 14)
    assert hashes(cat, dog) == hashes(cat, dog, at_once=False)
    assert [shared(hashes(cat, dog), it) for it in (hashes(), hashes(cat), hashes(dog), hashes(cat, owl))] == [2] * 4
    assert shared(hashes(dog), hashes(Image(b"dog", 11, 14))) == 2
    assert shared(hashes(cat), hashes(cat, Image(b"dog", 19, 22))) == 4

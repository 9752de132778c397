"""Attention and sorts in a file, where nothing compares the export with torch."""

import pytest
from torch import nn

import rebuild
from tests.support.scripts import check, disturbed, saved, scripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def encoder(batch_first=True):
    return disturbed(nn.TransformerEncoderLayer(6, 2, 8, batch_first=batch_first))


@pytest.mark.parametrize(
    "mask", ["torch.linspace(0, 1, 16).view(4, 4)", "torch.ones(4, 4).tril()", "-x[0, :, :4].abs()"]
)
def test_a_mask_that_the_fused_encoder_would_not_add_is_refused(mask, path):
    with pytest.raises(rebuild.UnsupportedError, match="mask of numbers"):
        rebuild.extract(saved(scripted(f"self.layer(x, {mask})", layer=encoder()), path), obs_shape=(4, 6))


def test_an_encoder_for_a_bare_observation_is_not_taken_to_have_a_batch(path):
    module = scripted("self.layer(x).mean(-2)", layer=encoder(batch_first=False))
    with pytest.raises(rebuild.UnsupportedError, match="one action for an observation with a batch axis"):
        rebuild.extract(saved(module, path), obs_shape=(4, 6))


def test_a_call_that_only_a_bare_observation_reaches_leaves_the_batch_axis_open(path):
    with pytest.raises(rebuild.UnsupportedError, match=r"without a batch axis.* uses torch.erfinv"):
        rebuild.extract(saved(scripted("x.erfinv() if x.dim() == 1 else x"), path), obs_shape=(4,))


def test_an_encoder_on_one_sequence(path):
    check(saved(scripted("self.layer(x.view(4, 6)).view(1, -1)", layer=encoder()), path), (24,))


def test_attention_across_the_batch_is_a_doubt(path):
    saved(scripted("self.layer(x.unflatten(1, [4, 6])).flatten(1)", layer=encoder(batch_first=False)), path)
    with pytest.raises(rebuild.RebuildError, match="attends across the rows"):
        rebuild.extract(path, obs_shape=(24,))
    check(path, (24,), accept="rows")


def test_attention_to_a_single_token_is_no_doubt(path):
    check(saved(scripted("self.layer(x.unsqueeze(1)).flatten(1)", layer=encoder()), path), (6,))


def test_an_encoder_that_packs_its_tokens_is_read_once_it_does_not(path):
    def save(packs):
        layers = nn.TransformerEncoder(encoder(), 1, enable_nested_tensor=packs)
        padding = "torch.arange(4).view(1, 4) > x[..., 0].argmax(1, True)"
        return saved(scripted(f"self.layers(x, None, {padding})", layers=layers), path)

    with pytest.raises(rebuild.UnsupportedError, match=r"nested tensor.*\n.*enable_nested_tensor=False"):
        rebuild.extract(save(packs=True), obs_shape=(4, 6))
    check(save(packs=False), (4, 6))


def test_an_open_order_gets_a_note_and_a_stable_one_does_not(path):
    assert "break the tie" in check(saved(scripted("x.topk(2, 1)[1]"), path), (4,)).notes[0]
    stable = scripted("x.relu().argsort(stable=True, dim=1, descending=True)")
    assert not check(saved(stable, path), (4,)).notes

import gguf
import numpy as np
import pytest

from tests.support.media_models import convert_to_gguf

pytestmark = pytest.mark.full


def test_import_matches_llama_cpp_conversion(model):
    actual, expected = (
        gguf.GGUFReader(model),
        gguf.GGUFReader(convert_to_gguf("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")),
    )
    tensors = {tensor.name: tensor for tensor in expected.tensors}
    assert {tensor.name for tensor in actual.tensors} == tensors.keys()
    for tensor in actual.tensors:
        assert tensor.tensor_type == tensors[tensor.name].tensor_type
        assert np.array_equal(tensor.data, tensors[tensor.name].data), tensor.name

    def read_metadata(reader):
        return {
            key: field.contents() for key, field in reader.fields.items() if key.startswith(("llama.", "tokenizer."))
        }

    assert read_metadata(actual) == read_metadata(expected)

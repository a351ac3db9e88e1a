"""Exports a function with either exporter, and runs the result in onnxruntime."""

import io

import onnx
import onnxruntime
import torch


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def model_bytes(function, examples, exporter, varying):
    module = Call(function).eval()
    if exporter == "dynamo":
        shapes = [dict.fromkeys(varying(x), torch.export.Dim.DYNAMIC) for x in examples]
        program = torch.onnx.export(
            module, examples, dynamic_shapes=(tuple(shapes),), verbose=False
        )
        return program.model_proto.SerializeToString()
    names = [f"input{i}" for i in range(len(examples))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis in varying(x)}
        for name, x in zip(names, examples, strict=True)
    }
    file = io.BytesIO()
    torch.onnx.export(module, examples, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return file.getvalue()


def all_but_columns(x):
    return range(max(1, x.dim() - 1))


def exported(function, examples, exporter, varying=all_but_columns):
    """A function that returns the model's outputs, as a list of tensors."""
    content = model_bytes(function, tuple(examples), exporter, varying)
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)

    def run(*inputs):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run

"""The custom operators in which a vendor's compiler leaves code for one accelerator, in place of a model's nodes."""

from litesplit.engine.tflite.graph import Node, TfliteModel

# By the start of the operator's name: the hardware, and the tool that compiles for it.
_COMPILERS = {
    "edgetpu": ("an Edge TPU", "edgetpu_compiler"),
    "ethos-u": ("an Arm Ethos-U NPU", "Vela"),
    "NeutronGraph": ("an NXP Neutron NPU", "neutron-converter"),
    "vsi-npu": ("a VeriSilicon NPU", "its compiler"),
    "DISPATCH_OP": ("one vendor's NPU", "LiteRT's ahead-of-time compiler"),
}


def npu_compiler(op: str) -> tuple[str, str] | None:
    """The hardware that alone runs this operator, and the tool that wrote it. None for any other operator."""
    return next((found for start, found in _COMPILERS.items() if op.startswith(start)), None)


def npu_node(model: TfliteModel) -> tuple[int, Node, str, str] | None:
    """The first node that is compiled for an accelerator: its subgraph, itself, the hardware and the compiler."""
    for index, graph in enumerate(model.graphs):
        for node in graph.nodes:
            if node.is_custom and (found := npu_compiler(node.op)):
                return index, node, *found
    return None


def npu_remedy(compiler: str) -> str:
    return f"Use the .tflite that went into {compiler}, since the compiled file no longer holds those operators."

"""HAWQ-V3 (Yao et al., 2021): a network that integer arithmetic alone can run."""

from torch import Tensor

from ....models.quantisation.convert import to_integer_graph
from ....models.quantisation.layers import FoldingLayer, Precision, QuantisedLayer, Sum
from ....models.quantisation.program import compile_program
from ...checkpoint import DEFAULT_VARIANT
from ...config import Config
from ...errors import RunError
from .method import Quantised, Time
from .options import HawqOptions

# The published configurations of ResNet-18 and ResNet-50: a digit for each main-path convolution.
SCHEMES = {
    "modelsize_0.75": ("8888888888848884", "888888888888888888888888888888888888888848848848"),
    "modelsize_0.5": ("8888888888888444", "888888888888888888888848888844888848848848844844"),
    "modelsize_0.25": ("8888888888884444", "888888888888888888888848844844844844444448444844"),
    "bops_0.75": ("8888888488848484", "888888848888888888848848888844848848848848888888"),
    "bops_0.5": ("8884888488444444", "888888848848848844848848844844844844848848848848"),
    "bops_0.25": ("8884844444444444", "848448844848444444844848444444444444444848844844"),
    "latency_0.75": ("8888888488848484", "888888848848888888848848888848888848848848888888"),
    "latency_0.5": ("8888848488448444", "888888844848888848848848444844844844844848848848"),
    "latency_0.25": ("8884844444444444", "888848844848444444844448444444444444444848844844"),
}


class Hawq(Quantised):
    Options = HawqOptions
    layer_kind = FoldingLayer

    def _complete(self, example: Tensor) -> None:
        options = self.options
        widths = [*options.bits[0]]
        widths += [
            bits or 0 for rule in options.policy for bits in (rule.weight_bits, rule.input_bits)
        ]
        if max(widths) > 8:
            raise RunError("method: hawq's integer layers take 8 bits at most")
        self._scheme = self._read_scheme(options.scheme) if options.scheme else {}
        if self._scheme:
            self.names = [DEFAULT_VARIANT]
        self.network = to_integer_graph(self.network, options.momentum)
        self._sums = [module for module in self.network.modules() if isinstance(module, Sum)]
        self._apply_policy(self.layers)
        compile_program(self.network.eval(), example)  # So that a refusal comes before training.
        self.network.train()

    def check(self, config: Config) -> None:
        super().check(config)
        if config.val.calibration_batches:
            raise RunError("val.calibration_batches: hawq scores its BNs folded into the weights")

    def seek(self, time: Time) -> None:
        fold_at = self.options.fold_at
        self.layers[0].shared.folded = fold_at is not None and time.since(fold_at) >= 0
        super().seek(time)

    def _enter_phase(self) -> None:
        super()._enter_phase()
        for each in self._sums:
            each.age = min(self.time.step, 1)

    def _default_precision(self, layer: QuantisedLayer, weight: int, input_: int) -> Precision:
        if self._is_end(layer):
            return Precision(8, 8)
        bits = self._scheme.get(layer.name)
        return Precision(bits or weight, bits or input_)

    def _read_scheme(self, scheme: str) -> dict[str, int]:
        """A shortcut takes the bits of the layer that shares its input."""
        inner = self.layers[1:-1]
        main = [layer.name for layer in inner if not layer.facts.sibling]
        fitting = [digits for digits in SCHEMES.get(scheme, [scheme]) if len(digits) == len(main)]
        if not fitting or set(fitting[0]) - set("2345678"):
            raise RunError(
                f"method.scheme: expected {len(main)} digits from 2 to 8, one for each main-path "
                f"convolution; or, for ResNet-18 and ResNet-50, one of {', '.join(SCHEMES)}"
            )
        bits = dict(zip(main, map(int, fitting[0]), strict=True))
        return {layer.name: bits.get(layer.facts.sibling or layer.name, 8) for layer in inner}

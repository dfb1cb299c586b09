from torch import Tensor

from paceline.engine.cache.storage import CacheSpec
from paceline.engine.errors import StartupError
from paceline.engine.layers.rope import Rope
from paceline.engine.layers.stack import Batch
from paceline.engine.weights.scope import Scope
from paceline.kernels import runtime
from paceline.kernels.attention.paged import NO_WINDOW, Sight, attend
from paceline.kernels.attention.rotary import Projection, rotate_and_store
from paceline.kernels.gemm.ops import matmul


class Attention:
    def __init__(
        self,
        scope: Scope,
        hidden: int,
        query_heads: int,
        spec: CacheSpec,
        rope: Rope,
        eps: float,
        *,
        scale: float | None = None,
        norms: str = "qk",
    ) -> None:
        """`norms` names the projections whose heads are normed."""
        dim = spec.heads.value_dim
        if runtime.uses_triton() and dim not in (16, 32, 64, 128, 256, 512):
            raise StartupError(f"The GPU kernels take heads of 16 to 512 values, in powers of two, not {dim}.")
        outputs = {"q_proj": query_heads * dim, "k_proj": spec.heads.count * dim}
        if not spec.heads.values_are_keys:
            outputs["v_proj"] = spec.heads.count * dim
        self.inputs = scope.linear(hidden, **outputs)
        self.output = scope.linear(query_heads * dim, o_proj=hidden)
        query_norm, key_norm = (scope.norm(f"{name}_norm", dim) if name in norms else None for name in "qk")
        self.projection = Projection(query_heads, True, query_norm, key_norm, "v" in norms, eps)
        self.sight = Sight(dim**-0.5 if scale is None else scale, spec.window or NO_WINDOW)
        self.rope = rope
        self.claim = scope.caches.claim(spec, scope.checkpoint.cache_scales(scope.prefix[:-1]))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        cache, rotation = self.claim.cache, batch.rotation(self.rope)
        queries = rotate_and_store(matmul(x, self.inputs), self.projection, rotation, cache, batch.rows, x.dtype)
        return matmul(attend(queries, cache, batch.rows, self.sight), self.output)

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.engine.cache.storage import CacheSpec, Claim
from paceline.engine.errors import StartupError
from paceline.engine.layers.rope import Rope
from paceline.engine.layers.stack import Batch
from paceline.engine.weights.scope import Scope
from paceline.kernels import runtime
from paceline.kernels.attention.paged import NO_WINDOW, Sight, attend
from paceline.kernels.attention.rotary import Projection, rotate_and_store
from paceline.kernels.gemm.ops import matmul
from paceline.kernels.gemm.packing import Weight


@dataclass
class Attention:
    inputs: Weight
    output: Weight
    projection: Projection
    sight: Sight
    rope: Rope
    spec: CacheSpec
    claim: Claim

    @classmethod
    def load(
        cls,
        scope: Scope,
        hidden: int,
        query_heads: int,
        spec: CacheSpec,
        rope: Rope,
        eps: float,
        *,
        scale: float | None = None,
        norms: str = "qk",
    ) -> "Attention":
        """`norms` names the projections whose heads are normed."""
        dim = spec.heads.value_dim
        if runtime.uses_triton() and dim not in (16, 32, 64, 128, 256, 512):
            raise StartupError(f"The GPU kernels take heads of 16 to 512 values, in powers of two, not {dim}.")
        outputs = {"q_proj": query_heads * dim, "k_proj": spec.heads.number * dim}
        if not spec.heads.values_are_keys:
            outputs["v_proj"] = spec.heads.number * dim
        query_norm, key_norm = (scope.norm(f"{name}_norm", dim) if name in norms else None for name in "qk")
        return cls(
            scope.linear(hidden, **outputs),
            scope.linear(query_heads * dim, o_proj=hidden),
            Projection(query_heads, True, query_norm, key_norm, "v" in norms, eps),
            Sight(dim**-0.5 if scale is None else scale, spec.window or NO_WINDOW),
            rope,
            spec,
            scope.caches.claim(spec, scope.checkpoint.cache_scales(scope.prefix[:-1])),
        )

    def reader(self, scope: Scope, hidden: int, query_heads: int) -> "Attention":
        """A layer with only queries of its own, which attends to this one's cache."""
        dim = self.spec.heads.value_dim
        projection = self.projection._replace(
            query_heads=query_heads, stores=False, query_norm=scope.norm("q_norm", dim)
        )
        inputs, output = scope.linear(hidden, q_proj=query_heads * dim), scope.linear(query_heads * dim, o_proj=hidden)
        return Attention(inputs, output, projection, self.sight, self.rope, self.spec, self.claim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return matmul(self.mix(matmul(x, self.inputs), batch, x), self.output)

    def mix(self, product: Tensor, batch: Batch, like: Tensor) -> Tensor:
        """From the input projection's parts to the heads' outputs, in the dtype of `like`."""
        cache, rotation = self.claim.cache, batch.rotation(self.rope)
        # GPUs widen FP8 to FP16 in one instruction for two values, and to BF16 in four slow ones.
        working = torch.float16 if runtime.uses_triton() and cache.rows.itemsize == 1 else like.dtype
        queries = rotate_and_store(product, self.projection, rotation, cache, batch.rows, working)
        return attend(queries, cache, batch.rows, self.sight, like.dtype)

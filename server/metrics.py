"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work, and the periodic log line."""

import asyncio
import logging
import time
from collections import Counter as Tally
from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from paceline.engine.protocol import Ready, Report, Start, Stats
from paceline.server.settings import ServerSettings

log = logging.getLogger(__name__)

FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6, 8)] + [1000, 3000]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
POOR_FIT = 0.35
"""A drafter that fits has its first token accepted in 0.7 to 0.95 of rounds."""
ROUNDS_TO_JUDGE = 1000


class Metrics:
    def __init__(self, settings: ServerSettings, ready: Ready) -> None:
        # `vllm bench serve` matches names by substring, and would count the `_created` series in.
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._labels = {"model_name": settings.model_names[0], "engine": "0"}
        self._latest = Stats()
        self._recent: Tally[str] = Tally()
        self._recent_accepted: Tally[int] = Tally()
        speculation, real = settings.engine.speculation, settings.engine.load_format != "dummy"
        self._drafter_on_trial = speculation.model if speculation and speculation.method != "ngram" and real else None
        self._trial: Tally[str] = Tally()

        self._gauge("num_requests_running", "Sequences in the batch.").set_function(lambda: self._latest.running)
        self._gauge("num_requests_waiting", "Sequences in the queue.").set_function(lambda: self._latest.waiting)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            self._gauge(name, "Share of the cache in use, 0 to 1.").set_function(lambda: self._latest.cache_usage)
        self._gauge(
            "cache_config_info",
            "The cache's size.",
            block_size=str(ready.page_tokens),
            num_gpu_blocks=str(ready.cache_tokens // ready.page_tokens),
            enable_prefix_caching=str(settings.engine.enable_prefix_caching),
        ).set(1)

        self._counters = {
            "prompt": self._counter("vllm:prompt_tokens", "Prompt tokens, cached ones included."),
            "cached": self._counter("vllm:prompt_tokens_cached", "Prompt tokens that came from the cache."),
            "generated": self._counter("vllm:generation_tokens", "Tokens generated."),
            "prefix_queries": self._counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache."),
            "prefix_hits": self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
            "preemptions": self._counter("vllm:num_preemptions", "Sequences put back in the queue by a full cache."),
            "nan_failures": self._counter("paceline:nan_failures", "Sequences failed because of NaN logits."),
            "drafts": self._counter("vllm:spec_decode_num_drafts", "Rounds that verified a draft."),
            "draft_tokens": self._counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified."),
            "accepted": self._counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."),
        }
        self._accepted_at = self._family("vllm:spec_decode_num_accepted_tokens_per_pos", "By depth.", "position")
        self._accepted_at.labels(position=0, **self._labels)
        finished = self._family("vllm:request_success", "Sequences ended, by reason.", "finished_reason")
        self.finished = {reason: finished.labels(finished_reason=reason, **self._labels) for reason in FINISH_REASONS}

        self.total_time = self._histogram("e2e_request_latency_seconds", "From submission to the end.", SECONDS)
        self.first_token_time = self._histogram("time_to_first_token_seconds", "To the first output.", SECONDS)
        self.output_gap = self._histogram("inter_token_latency_seconds", "Between a sequence's outputs.", SECONDS)
        self.token_time = self._histogram("request_time_per_output_token_seconds", "Mean decode time.", SECONDS)
        self.queue_time = self._histogram("request_queue_time_seconds", "Time in the queue.", SECONDS)
        self.prefill_time = self._histogram("request_prefill_time_seconds", "Time in prefill.", SECONDS)
        self.decode_time = self._histogram("request_decode_time_seconds", "First output to last.", SECONDS)
        self.prompt_length = self._histogram("request_prompt_tokens", "Tokens in a prompt.", TOKENS)
        self.reply_length = self._histogram("request_generation_tokens", "Tokens in a reply.", TOKENS)
        self.longest_choice = self._histogram("request_max_num_generation_tokens", "Longest of n replies.", TOKENS)

    def observe(self, report: Report) -> None:
        stats = self._latest = report.stats
        self.count(
            generated=sum(len(output.tokens) for output in report.outputs),
            prefix_queries=stats.prefix_queries,
            prefix_hits=stats.prefix_hits,
            preemptions=stats.preemptions,
            nan_failures=stats.nan_failures,
            drafts=stats.drafts,
            draft_tokens=stats.draft_tokens,
            accepted=sum(stats.accepted_by_position),
        )
        for position, accepted in enumerate(stats.accepted_by_position):
            self._accepted_at.labels(position=position, **self._labels).inc(accepted)
            self._recent_accepted[position] += accepted
        if self._drafter_on_trial:
            self._judge_drafter(stats)

    def _judge_drafter(self, stats: Stats) -> None:
        """A drafter that does not fit changes no text, so nothing else would tell."""
        self._trial.update(rounds=stats.drafts, right=sum(stats.accepted_by_position[:1]))
        if self._trial["rounds"] >= ROUNDS_TO_JUDGE:
            if (share := self._trial["right"] / self._trial["rounds"]) < POOR_FIT:
                log.warning(
                    "The first drafted token is accepted in only %.0f%% of rounds, where 70%% or more is usual. "
                    "The drafter (%s) may not fit this model: run `paceline check-draft`.",
                    100 * share,
                    self._drafter_on_trial,
                )
            self._drafter_on_trial = None

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            if amount:
                self._counters[name].inc(amount)
                self._recent[name] += amount

    async def log_periodically(self, interval: float) -> None:
        while interval:
            began = time.monotonic()
            await asyncio.sleep(interval)
            if self._recent or self._latest.running or self._latest.waiting:
                log.info("%s", self._summary(time.monotonic() - began))
            self._recent.clear()
            self._recent_accepted.clear()

    def _summary(self, seconds: float) -> str:
        recent, latest = self._recent, self._latest
        parts = [
            f"prefill {(recent['prompt'] - recent['cached']) / seconds:.0f} tok/s",
            f"decode {recent['generated'] / seconds:.1f} tok/s",
            f"{latest.running} running",
            f"{latest.waiting} waiting",
            f"cache {latest.cache_usage:.1%}",
        ]
        if recent["prefix_queries"]:
            parts.append(f"prefix hits {recent['prefix_hits'] / recent['prefix_queries']:.0%}")
        if recent["preemptions"]:
            parts.append(f"{recent['preemptions']} preempted")
        if drafts := recent["drafts"]:
            rates = " ".join(f"{accepted / drafts:.2f}" for accepted in self._recent_accepted.values())
            parts.append(f"acceptance length {1 + recent['accepted'] / drafts:.2f} (by position: {rates})")
        return ", ".join(parts)

    def _gauge(self, name: str, meaning: str, **labels: str) -> Gauge:
        labels |= self._labels
        return Gauge(f"vllm:{name}", meaning, labels, registry=self.registry).labels(**labels)

    def _family(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, [*self._labels, *labels], registry=self.registry)

    def _counter(self, name: str, meaning: str) -> Counter:
        return self._family(name, meaning).labels(**self._labels)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, self._labels, registry=self.registry, buckets=buckets)
        return family.labels(**self._labels)


class RequestClock:
    """Times one sequence."""

    def __init__(self, metrics: Metrics, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._prompt_tokens = prompt_tokens
        self._submitted = time.monotonic()
        self._first = self._last = self._submitted

    def tick(self, now: float, start: Start | None) -> None:
        metrics = self._metrics
        if start is None:
            metrics.output_gap.observe(now - self._last)
        else:
            self._first = now
            metrics.count(prompt=self._prompt_tokens, cached=start.cached_tokens)
            metrics.first_token_time.observe(now - self._submitted)
            metrics.queue_time.observe(start.queued_seconds)
            metrics.prefill_time.observe(max(now - self._submitted - start.queued_seconds, 0))
        self._last = now

    def finish(self, reason: str, generated: int) -> None:
        metrics, decoding = self._metrics, self._last - self._first
        metrics.finished[reason].inc()
        metrics.total_time.observe(time.monotonic() - self._submitted)
        metrics.prompt_length.observe(self._prompt_tokens)
        metrics.reply_length.observe(generated)
        if generated:
            metrics.decode_time.observe(decoding)
        if generated > 1:
            metrics.token_time.observe(decoding / (generated - 1))

"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from tritonkern.server.dispatcher import Dispatcher


def _ratio(count: float, total: float) -> float:
    return count / total if total else 0.0


def prometheus_text(dispatcher: Dispatcher) -> str:
    totals, worker = dispatcher.totals, dispatcher.worker
    read, stats = totals["prompt"] - totals["cached"], worker.stats
    counters = {
        "prompt_tokens_total": (read, "Prompt tokens that were read"),
        "prompt_tokens_cached_total": (totals["cached"], "Prompt tokens that came from the cache"),
        "prompt_seconds_total": (totals["prompt_seconds"], "Time to the first token, summed over sequences"),
        "tokens_predicted_total": (totals["generated"], "Tokens generated"),
        "tokens_predicted_seconds_total": (totals["seconds"], "Time after the first token, summed over sequences"),
        "n_decode_total": (worker.steps, "Steps of the engine"),
        "n_tokens_max": (dispatcher.longest, "Tokens in the longest sequence"),
        "spec_decode_num_draft_tokens_total": (totals["drafted"], "Tokens drafted"),
        "spec_decode_num_accepted_tokens_total": (totals["accepted"], "Drafted tokens that were accepted"),
        "spec_decode_num_drafts_total": (totals["verified"], "Drafts verified"),
    }
    gauges = {
        "prompt_tokens_seconds": (_ratio(read, totals["prompt_seconds"]), "A sequence's mean prompt rate"),
        "predicted_tokens_seconds": (_ratio(totals["generated"], totals["seconds"]), "A sequence's mean decoding rate"),
        "requests_processing": (stats.running, "Sequences that hold a slot"),
        "requests_deferred": (stats.waiting, "Sequences that wait for one"),
        "n_busy_slots_per_decode": (_ratio(worker.busy_slots, worker.steps), "Sequences that a step advances"),
        "kv_cache_tokens": (stats.used_tokens, "Tokens of the KV pool that running sequences hold"),
        "kv_cache_usage_ratio": (_ratio(stats.used_tokens, stats.pool_tokens), "Their share of the pool"),
    }
    return "".join(
        f"# HELP llamacpp:{name} {text}\n# TYPE llamacpp:{name} {kind}\nllamacpp:{name} {value}\n"
        for kind, metrics in (("counter", counters), ("gauge", gauges))
        for name, (value, text) in metrics.items()
    )

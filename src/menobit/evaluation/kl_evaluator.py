"""Running candidate models block by block, and scoring each token against the original."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.data.batching import BATCH_TOKENS, SEQUENCE_LENGTH, TokenIds, create_batches
from menobit.data.prompts import Prompt, encode_prompts
from menobit.data.tokenization import TextEncoder
from menobit.evaluation.divergence import Divergence, compute_divergence
from menobit.evaluation.template_preamble import create_scoring_mask, encode_preamble
from menobit.infra.offload import OffloadStore
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.infra.progress import Advance
from menobit.infra.resume_store import ResumeStore
from menobit.infra.transfers import move_to_device, move_to_host
from menobit.kernels.scoring.skinny_matmul import should_use_skinny_linear, skinny_linear
from menobit.models.execution.activation_stream import list_input_parameters, list_output_parameters
from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader
from menobit.models.execution.greedy_generation import generate_greedy, generate_sequence
from menobit.models.execution.linear_patching import patch_linear_layers
from menobit.models.execution.paging import page_parameters
from menobit.models.execution.parallel_reader import ParallelReader
from menobit.models.execution.reloaded_model import ReloadedModel
from menobit.models.loading.reader import PretrainedModelReader

type Candidate = tuple[BlockwiseModel, WeightReader]
# The last block's output for each batch of the head, and the tokens generated for each prompt.
type ForwardOutput = tuple[list[Tensor], list[list[int]]]
# Returns the logits of tokens that start at a position. It has seen the earlier ones, unless at 0.
type RuntimeForward = Callable[[TokenIds, int], Tensor]


class ScoredSequence(NamedTuple):
    domain: str
    ids: TokenIds
    divergence: Divergence  # the last token has no target, so its NLLs are meaningless
    is_scored: Tensor  # [tokens]: whether a position counts in the reported metrics

    def select_scored(self) -> Divergence:
        return Divergence(*(field[self.is_scored] for field in self.divergence))


class GeneratedAnswer(NamedTuple):
    prompt: Prompt
    original: TokenIds  # without a stop token
    candidate: TokenIds


class CandidateScores(NamedTuple):
    sequences: list[ScoredSequence]
    answers: list[GeneratedAnswer]

    @property
    def mean_kl(self) -> float:
        return float(torch.cat([sequence.select_scored().kl for sequence in self.sequences]).mean())

    @property
    def is_finite(self) -> bool:
        return all(sequence.divergence.kl.isfinite().all() for sequence in self.sequences)


def cache_head_weight(model: BlockwiseModel, read: WeightReader) -> Candidate:
    """Wrap `read` to read the head once. A tied head is needed before and after the blocks."""
    if isinstance(model, ReloadedModel):  # it loads its weights from its own directory
        return model, read
    read_head = cache(partial(read, model.source.head))
    return model, lambda name: read_head() if name == model.source.head else read(name)


class KlEvaluator:
    """Scores candidates on `sequences`, by domain, against one pass of the original in `dtype`.

    One block is in memory at a time. If `max_new_tokens` is positive, each model also generates
    answers, for which all its blocks are kept in `offload_store`.
    """

    def __init__(
        self,
        source: PretrainedModelReader,
        sequences: dict[str, list[TokenIds]],
        device: torch.device,
        max_new_tokens: int = 0,
        offload_store: OffloadStore | None = None,
        dtype: torch.dtype = torch.float32,
        with_tool_call: bool = False,
    ) -> None:
        self.source, self._device, self._max_new_tokens = source, device, max_new_tokens
        self._offload_store, self.dtype = offload_store or OffloadStore(), dtype
        self._sequences = [(domain, ids) for domain in sequences for ids in sequences[domain]]
        all_ids = [ids for _, ids in self._sequences]
        self._batches = create_batches(all_ids, BATCH_TOKENS[device.type])
        self._head_batches = _split_for_head(self._batches)
        self._targets = _split_for_head([batch.roll(-1, 1) for batch in self._batches])
        encoder, row_count = TextEncoder.from_source(source), source.shapes[source.head][0]
        self._stop_ids = sorted(token for token in encoder.stop_ids if token < row_count)
        self._preamble = encode_preamble(encoder)
        prompts = encode_prompts(source, with_tool_call) if max_new_tokens else []
        limit = source.context_length - max_new_tokens
        self._prompts = [prompt for prompt in prompts if 0 < len(prompt.ids) <= limit]
        answer_lengths = (len(prompt.ids) + max_new_tokens for prompt in self._prompts)
        self.max_length = max([*map(len, all_ids), *answer_lengths])
        self._reference_output: ForwardOutput | None = None

    def create_model(self) -> BlockwiseModel:
        return BlockwiseModel(self.source, self._device, self.dtype)

    def create_reference(self) -> Candidate:
        model = self.create_model()
        return cache_head_weight(model, ParallelReader(model, self.source.read_tensor))

    def count_steps(self, candidate_count: int, with_reference: bool = True) -> int:
        """Return the number of progress steps in `score_candidates`."""
        pass_count = candidate_count + (with_reference and self._reference_output is None)
        return pass_count * len(self.source.blocks) + len(self._head_batches)

    def score_candidates(
        self, candidates: Sequence[Candidate], advance: Advance
    ) -> list[CandidateScores]:
        models = [self.create_reference(), *starmap(cache_head_weight, candidates)]
        self._reference_output = self._reference_output or self.run_forward(models[0], advance)
        outputs = [self.run_forward(candidate, advance) for candidate in models[1:]]
        return self.score_outputs(models, [self._reference_output, *outputs], advance)

    def score_runtime(self, forward: RuntimeForward, advance: Advance) -> CandidateScores:
        """Score a model that another program runs, with a context of `max_length` tokens."""
        model, read = reference = self.create_reference()
        self._reference_output = self._reference_output or self.run_forward(reference, advance)
        (states, original), length = self._reference_output, self._max_new_tokens
        starts = [
            int(part[0, 0]) for part in _split_for_head([*map(_get_positions, self._batches)])
        ]

        def compute_logits(batch: int) -> Tensor:
            rows = [forward(ids, starts[batch]) for ids in self._head_batches[batch].tolist()]
            return move_to_device(torch.cat(rows), self._device)

        with model.load_parameters(list_output_parameters(model), read):
            head = partial(self._compute_logits, model, states)
            [sequences] = self._compare_logits([head, compute_logits], advance, SINGLE_PROCESS)
        options = length, self._stop_ids, len(self.source.tokenizer)
        answers = [generate_sequence(forward, prompt.ids, *options) for prompt in self._prompts]
        return CandidateScores(sequences, self._pair_answers(original, answers))

    def measure_kl(self, model: BlockwiseModel, advance: Advance) -> float:
        """Return the mean KL from the original over all tokens, with the weights of `model`."""
        [scores] = self.score_candidates([(model, model.read_weight)], advance)
        return float(torch.cat([sequence.divergence.kl for sequence in scores.sequences]).mean())

    def run_forward(
        self, candidate: Candidate, advance: Advance, resume_store: ResumeStore | None = None
    ) -> ForwardOutput:
        """Run the blocks. Every parameter but an untied head is read, even in resumed blocks."""
        (model, read), prompts = candidate, [prompt.ids for prompt in self._prompts]
        with ExitStack() as stack:
            names = model.outer_names if prompts else list_input_parameters(model)
            stack.enter_context(model.load_parameters(names, read))
            embeddings = map(model.embed_tokens, self._batches)
            hidden, unread_blocks = OffloadStore().create_cache(embeddings), list(model.blocks)

            def process_block(block: str, should_run: bool = True) -> None:
                if not prompts:
                    stack.close()  # only generation needs the earlier blocks
                stack.enter_context(model.load_parameters(model.get_parameter_names(block), read))
                if should_run:
                    model.run_batches(block, hidden)
                if prompts:
                    module = model.model.get_submodule(block)
                    stack.enter_context(page_parameters(module, self._offload_store))
                unread_blocks.remove(block)

            if resume_store:
                for block in resume_store.iterate_steps("pass", model.blocks, [hidden], advance):
                    process_block(block)
            else:
                for block in model.blocks:
                    process_block(block)
                    advance(1)
            while unread_blocks:
                process_block(unread_blocks[0], should_run=False)
            states = _split_for_head(move_to_host([*hidden]))
            if not prompts:
                return states, []
            model.model.config._attn_implementation = model.native_attention
            if not isinstance(model, ReloadedModel):  # whose layers are its runtime's
                stack.enter_context(
                    patch_linear_layers(model, skinny_linear, should_use_skinny_linear)
                )
            return states, generate_greedy(model, prompts, self._max_new_tokens, self._stop_ids)

    def score_outputs(
        self,
        models: Sequence[Candidate],
        outputs: Sequence[ForwardOutput],
        advance: Advance,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> list[CandidateScores]:
        """Score `models[1:]` against the reference, `models[0]`, with all heads loaded at once."""
        with ExitStack() as stack:
            for model, read in reversed(models):  # dequantizing a head takes the most memory
                stack.enter_context(model.load_parameters(list_output_parameters(model), read))
            heads = [
                partial(self._compute_logits, model, states)
                for (model, _), (states, _) in zip(models, outputs, strict=True)
            ]
            by_candidate = self._compare_logits(heads, advance, process_group)
        return [
            CandidateScores(sequences, self._pair_answers(outputs[0][1], answers))
            for sequences, (_, answers) in zip(by_candidate, outputs[1:], strict=True)
        ]

    def _compute_logits(self, model: BlockwiseModel, states: list[Tensor], batch: int) -> Tensor:
        return model.compute_logits(move_to_device(states[batch], self._device)).flatten(0, 1)

    def _compare_logits(
        self,
        heads: Sequence[Callable[[int], Tensor]],
        advance: Advance,
        process_group: ProcessGroup,
    ) -> list[list[ScoredSequence]]:
        """Compare `heads[1:]` with `heads[0]`. Each returns the logits of a batch, by its index."""
        stop_ids = move_to_device(torch.tensor(self._stop_ids, dtype=torch.long), self._device)

        def score_batch(batch: int) -> list[Divergence]:
            targets = move_to_device(self._targets[batch].flatten(), self._device)
            reference = heads[0](batch)
            divergences = [
                compute_divergence(reference, head(batch), targets, stop_ids) for head in heads[1:]
            ]
            advance(min(process_group.size, len(self._head_batches) - batch))
            return move_to_host(divergences)

        tasks = [partial(score_batch, batch) for batch in range(len(self._head_batches))]
        by_candidate, lengths = [], [len(ids) for _, ids in self._sequences]
        for batches in zip(*process_group.distribute_tasks(tasks), strict=True):
            fields = (field.split(lengths) for field in Divergence.concatenate(batches))
            sequences = [
                ScoredSequence(
                    domain, ids, Divergence(*rows), create_scoring_mask(ids, self._preamble)
                )
                for (domain, ids), *rows in zip(self._sequences, *fields, strict=True)
            ]
            by_candidate.append(sequences)
        return by_candidate

    def _pair_answers(
        self, original: list[TokenIds], candidate: list[TokenIds]
    ) -> list[GeneratedAnswer]:
        return [*map(GeneratedAnswer, self._prompts, original, candidate, strict=True)]


def _get_positions(batch: Tensor) -> Tensor:
    return torch.arange(batch.shape[1]).expand_as(batch)


def _split_for_head(batches: list[Tensor]) -> list[Tensor]:
    """Split batches of ids or states into at most `SEQUENCE_LENGTH` tokens: logits are large."""
    return [
        part
        for batch in batches
        for rows in batch.split(max(1, SEQUENCE_LENGTH // batch.shape[1]))
        for part in rows.split(SEQUENCE_LENGTH, dim=1)
    ]

"""Tokenize preference pairs into the columns that TRL's DPO collator reads."""

from chunk_trl.data.layouts.samples import EMPTY_PROMPT, EQUAL_ANSWERS, Chat, Pair, Raw, Sample
from chunk_trl.data.readers.records import BadRow, Drop
from chunk_trl.data.tokenize.encoding import BEYOND_MAX_LENGTH, Encoded, Encoder
from chunk_trl.data.tokenize.remarks import Remark
from chunk_trl.data.tokenize.turns import Conversation
from chunk_trl.data.tokenize.vocabulary import shared_length


class PairEncoder(Encoder):
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")

    def __call__(self, sample: Sample) -> Encoded:
        assert isinstance(sample, Pair)
        encoded = Encoded()
        (first, first_start), (second, second_start) = (
            self.raw(side, encoded) if isinstance(side, Raw) else self._chat(side, encoded)
            for side in (sample.chosen, sample.rejected)
        )
        # A raw prompt's last token may merge with one answer only. It then opens both, so that neither loses it.
        # So does an empty think block where the other answer reasons: whether to think is then what is preferred.
        start = min(first_start, second_start)
        if first_start != second_start:
            start = min(start, shared_length(first, second))
        prompt, chosen, rejected = first[:start], first[start:], second[start:]
        if second[:start] != prompt:
            raise BadRow("the chat template gives the two answers different prompts")
        if not prompt:
            raise Drop(EMPTY_PROMPT)
        if chosen == rejected:
            raise Drop(EQUAL_ANSWERS)

        encoded.length = max(len(first), len(second))
        self._require_whole(encoded.length)
        if self.max_length is not None and encoded.length > self.max_length:
            room = self.max_length - start
            if room <= 0:
                raise Drop(BEYOND_MAX_LENGTH, encoded.length, start)
            chosen, rejected = chosen[:room], rejected[:room]
            if chosen == rejected:
                raise Drop("equal answers within max_length")
            encoded.remarks.add(Remark.TRUNCATED)
        encoded.sequences.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
        encoded.supervised_tokens = len(chosen) + len(rejected)
        encoded.tokens = start + encoded.supervised_tokens
        return encoded

    def _chat(self, side: Chat, encoded: Encoded) -> tuple[list[int], int]:
        conversation = Conversation(side, self.templates.for_chat(side), encoded.remarks)
        *earlier, last = conversation.whole_turns(side.answers).values()
        prompt = conversation.prompt(side.answers[0]) if earlier else last.prompt
        if not all(
            last.prompt.startswith(prompt) and turn.answer.removesuffix(turn.stop) in last.prompt for turn in earlier
        ):
            raise BadRow("this answer has several turns, and the chat template rewrites earlier turns; keep one")
        prompt_ids, answer_ids = self.exchange("", prompt, last.prompt[len(prompt) :] + last.answer, last.stop)
        encoded.stops.add(last.stop)
        return prompt_ids + answer_ids, len(prompt_ids)

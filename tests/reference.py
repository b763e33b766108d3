"""The method written plainly: stock models, one document at a time, full logits, and Python lists.

It shares nothing with the product but the corrupted inputs and the random numbers to sample with.
"""

import copy
from collections import defaultdict

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import AutoModel, AutoModelForMaskedLM

GENERATOR_LOSS = {"rtd": "mlm", "std": "slm"}


class Reference:
    def __init__(self, networks):
        """Works on copies of the networks' parameters, in `self.weights`, which then hold the gradients."""
        blueprint = networks.blueprint
        self.weights = {name: value.detach().clone().requires_grad_() for name, value in networks.named_parameters()}
        self.mask_id, self.sharing, self.shared_head = (
            blueprint.tokenizer.mask_token_id,
            blueprint.sharing,
            blueprint.shared_head,
        )
        stock = {"attn_implementation": "eager"}
        self.generator = AutoModelForMaskedLM.from_config(copy.deepcopy(blueprint.generator), **stock).eval()
        self.discriminator = AutoModel.from_config(copy.deepcopy(blueprint.encoder), **stock).eval()

    def generate(self, ids):
        weights = {name: self.weights[f"generator.{name}"] for name, _ in self.generator.named_parameters()}
        return torch.func.functional_call(self.generator, weights, torch.tensor([ids])).logits[0]

    def discriminate(self, ids, course):
        weights = {name: self.encoder_weight(name) for name, _ in self.discriminator.named_parameters()}
        states = torch.func.functional_call(self.discriminator, weights, torch.tensor([ids])).last_hidden_state[0]
        head = f"heads.{'shared' if self.shared_head else course}_head"
        hidden = states @ self.weights[f"{head}.dense.weight"].T + self.weights[f"{head}.dense.bias"]
        output = self.weights[f"{head}.dense_prediction.weight"][0]
        return torch.nn.functional.gelu(hidden) @ output + self.weights[f"{head}.dense_prediction.bias"]

    def encoder_weight(self, name):
        generators = f"generator.{self.generator.base_model_prefix}.{name}"
        if self.sharing == "tied" and name.startswith("embeddings."):
            return self.weights[generators]
        if self.sharing == "disentangled" and name.endswith("_embeddings.weight"):
            return self.weights[generators].detach() + self.weights[f"discriminator.{name[:-7]}.delta.weight"]
        return self.weights[f"discriminator.{name}"]

    def losses(self, batch):
        """The nine losses of a batch, by name."""
        self.terms = defaultdict(list)
        for course, lesson in batch.lessons.items():
            first = lesson.corruption
            for row, documents in enumerate(first.text.documents):
                for number in range(1, int(documents.max()) + 1):
                    parts = (first.text.ids, first.chosen, first.original, lesson.uniforms)
                    self.teach(course, *(part[row, documents == number].tolist() for part in parts))
        return {name: sum(terms) / len(self.terms[name.removeprefix("re-")]) for name, terms in self.terms.items()}

    def teach(self, course, corrupted, chosen, original, uniforms):
        places = range(len(corrupted))
        logits, filled = self.generate(corrupted), list(corrupted)
        for place in (place for place in places if chosen[place]):
            filled[place] = int((logits[place].double().softmax(0).cumsum(0) <= uniforms[place]).sum())
            if course != "itd":
                self.terms[GENERATOR_LOSS[course]].append(cross_entropy(logits[place], torch.tensor(original[place])))

        labels = chosen if course == "itd" else [filled[place] != original[place] for place in places]
        verdicts = self.discriminate(filled, course)
        self.terms[course] += [binary_loss(verdicts[place], labels[place]) for place in places]
        if course == "itd":
            return

        pos4 = [place for place in places if labels[place] and verdicts[place] > 0]
        pos2_and_pos3 = [place for place in places if labels[place] != (verdicts[place] > 0)]
        retry = list(original)
        for place in pos4:
            retry[place] = self.mask_id if course == "rtd" else corrupted[place]
            filled[place] = original[place]
        logits, verdicts = self.generate(retry), self.discriminate(filled, course)
        self.terms[f"re-{GENERATOR_LOSS[course]}"] += [
            cross_entropy(logits[p], torch.tensor(original[p])) for p in pos4
        ]
        self.terms[f"re-{course}"] += [binary_loss(verdicts[place], labels[place]) for place in pos2_and_pos3]


def binary_loss(logit, label):
    return binary_cross_entropy_with_logits(logit, torch.tensor(float(label)))

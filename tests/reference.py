"""The method written plainly: stock models, one document at a time, full logits, and Python lists.

It shares nothing with the product but the corrupted inputs, the random numbers to sample with, and the untouched
tokens that were drawn for `clm`.
"""

import copy
from collections import Counter, defaultdict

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
        self.teacher = blueprint.teacher and AutoModel.from_config(copy.deepcopy(blueprint.teacher), **stock).eval()
        if self.teacher:
            self.teacher.load_state_dict(networks.teacher.state_dict())

    def generate(self, ids):
        weights = {name: self.weights[f"generator.{name}"] for name, _ in self.generator.named_parameters()}
        return torch.func.functional_call(self.generator, weights, torch.tensor([ids])).logits[0]

    def encode(self, ids):
        weights = {name: self.encoder_weight(name) for name, _ in self.discriminator.named_parameters()}
        return torch.func.functional_call(self.discriminator, weights, torch.tensor([ids])).last_hidden_state[0]

    def detect(self, states, course):
        head = "repeat_head" if course == "rep" else f"heads.{'shared' if self.shared_head else course}_head"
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

    def name_tokens(self, states):
        part = {name.removeprefix("word_head."): value for name, value in self.weights.items()}
        hidden = torch.nn.functional.gelu(states @ part["dense.weight"].T + part["dense.bias"])
        hidden = torch.nn.functional.layer_norm(hidden, hidden.shape[1:], part["norm.weight"], part["norm.bias"])
        words = self.discriminator.get_input_embeddings().weight
        table = next(name for name, value in self.discriminator.named_parameters() if value is words)
        return hidden @ self.encoder_weight(table).T + part["bias"]

    def losses(self, batch, retried=None):
        """The losses of a batch, by name. Only the rows in `retried`, or else all, get a second try."""
        self.terms, self.counts = defaultdict(list), Counter()
        for_clm = torch.stack([torch.zeros_like(group.text.real) for group in batch.groups.values()])
        if targets := batch.auxiliary.get("clm"):
            for_clm.view(-1)[targets.positions.index[targets.positions.valid]] = True
        for group, drawn in zip(batch.groups.values(), for_clm, strict=True):
            for row, documents in enumerate(group.text.documents):
                for number in range(1, int(documents.max()) + 1):
                    here = row, documents == number
                    taken = [view for view in group if view.loss_mask[here].any()]
                    chosen = {view.name: view.corruption.chosen[here].tolist() for view in taken}
                    parts = (group.text.ids, group.original, group.uniforms, drawn)
                    self.teach(chosen, *(part[here].tolist() for part in parts), retried is None or row in retried)
        return {name: sum(terms) / (self.counts[name] or len(terms)) for name, terms in self.terms.items()}

    def teach(self, chosen, corrupted, original, uniforms, drawn, is_retried):
        """One document, with the choices of each course that it takes."""
        places = range(len(corrupted))
        owner = {place: course for course in chosen for place in places if chosen[course][place]}
        logits, filled = self.generate(corrupted), list(corrupted)
        for place in owner:
            filled[place] = int((logits[place].double().softmax(0).cumsum(0) <= uniforms[place]).sum())
        states = self.encode(filled)
        for place, course in owner.items():
            if course != "itd":
                target = torch.tensor(original[place])
                self.terms[GENERATOR_LOSS[course]].append(cross_entropy(logits[place], target))
                self.counts[f"re-{GENERATOR_LOSS[course]}"] += is_retried
        for place in places if "word_head.bias" in self.weights else ():
            if owner[place] != "itd" if place in owner else drawn[place]:
                self.terms["clm"].append(cross_entropy(self.name_tokens(states)[place], torch.tensor(original[place])))
        for place in places if "repeat_head.dense.bias" in self.weights else ():
            self.terms["rep"].append(binary_loss(self.detect(states, "rep")[place], filled.count(filled[place]) > 1))
        if self.teacher:
            clean = [filled[place] if owner.get(place) == "itd" else original[place] for place in places]
            theirs = self.teacher(torch.tensor([clean]), output_hidden_states=True)
            depth = max(self.teacher.config.num_hidden_layers // 2, self.discriminator.config.num_hidden_layers)
            self.terms["distil"] += distances(states, theirs, depth, self.weights)

        labels = [owner.get(place) == "itd" or filled[place] != original[place] for place in places]
        pos4, pos2_and_pos3 = [], []
        for course in chosen:
            scores, judged = self.detect(states, course), [p for p in places if owner.get(p, course) == course]
            self.terms[course] += [binary_loss(scores[place], labels[place]) for place in judged]
            if course != "itd" and is_retried:
                self.counts[f"re-{course}"] += len(judged)
                pos4 += [place for place in judged if labels[place] and scores[place] > 0]
                pos2_and_pos3 += [(course, place) for place in judged if labels[place] != (scores[place] > 0)]

        retry = [self.mask_id if owner.get(place) == "itd" else original[place] for place in places]
        for place in pos4:
            retry[place] = self.mask_id if owner[place] == "rtd" else corrupted[place]
            filled[place] = original[place]
        logits, states = self.generate(retry), self.encode(filled)
        for place in pos4:
            loss = cross_entropy(logits[place], torch.tensor(original[place]))
            self.terms[f"re-{GENERATOR_LOSS[owner[place]]}"].append(loss)
        for course, place in pos2_and_pos3:
            self.terms[f"re-{course}"].append(binary_loss(self.detect(states, course)[place], labels[place]))


def distances(ours, theirs, depth, weights):
    """For each token of a document. `theirs` is the teacher's whole output, and `depth` that of its middle layer."""
    middle, last = theirs.hidden_states[depth][0].detach(), theirs.last_hidden_state[0].detach()

    def distance(name, state, target):
        guess = weights[f"teacher_head.{name}.weight"] @ state + weights[f"teacher_head.{name}.bias"]
        return 1 - guess @ target / guess.norm() / target.norm()

    whole = distance("mean", ours.mean(0), last.mean(0))
    return [
        distance("middle", state, middle[at]) + distance("last", state, last[at]) + whole
        for at, state in enumerate(ours)
    ]


def binary_loss(logit, label):
    return binary_cross_entropy_with_logits(logit, torch.tensor(float(label)))

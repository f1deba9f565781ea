"""The remedies in transformers, peft, diffusers and Lightning."""

import tempfile

import diffusers.models.modeling_utils
import lightning
import peft
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from equality.cases import case, device, rows, train


def llama(**settings):
    sizes = {"hidden_size": 136, "intermediate_size": 272, "vocab_size": 1100}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | settings))


def tokens(*shape):
    return torch.randint(3, 1100, shape).to(device())


def generate(model, length=40):
    prompts, mask = tokens(2, length), torch.ones(2, length, dtype=torch.long, device=device())
    mask[1, :5] = 0
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.eval().generate(prompts, attention_mask=mask, do_sample=False, **options)
    return result.sequences, result.logits


@case("stream", "chunked-prefill=16", "stream=1MiB chunked-prefill=16")
def generation_after_loading_with_a_device_map():
    with tempfile.TemporaryDirectory() as folder:
        llama(tie_word_embeddings=True).save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(folder, device_map=device())
        first = generate(model)
        model.save_pretrained(folder + "/again")
        return first, LlamaForCausalLM.from_pretrained(folder + "/again").state_dict()


@case("smaller-cache", expected="acts" if torch.cuda.device_count() else "declines")
def generation():
    return generate(llama().to(device()))


@case("split=4")
def generation_from_a_long_prompt():
    return generate(llama(intermediate_size=4096).to(device()), length=200)


@case("chunked-prefill=16", expected="declines")
def generation_with_positions_that_stretch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    return generate(llama(rope_parameters=rope, max_position_embeddings=20).to(device()))


@case("fused-attention")
def eager_attention_whose_weights_are_asked_for_later():
    model = llama(attn_implementation="eager").to(device())
    return generate(model), model(tokens(2, 9), output_attentions=True).attentions


@case("fused-attention", expected="declines")
def eager_attention_with_labels_after_padding():
    ids, mask = tokens(2, 9), (torch.arange(9) >= torch.tensor([[0], [4]])).to(device())
    model = llama(attn_implementation="eager").to(device())
    return model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss


@case("split=4")
def hidden_states_of_every_layer():
    model = llama(intermediate_size=4096).to(device()).eval()
    with torch.no_grad():
        return model(tokens(8, 64), output_hidden_states=True, use_cache=False).hidden_states


class WithLabels(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, labels=ids).loss


@case("checkpoint", "save-on-host", "chunked-loss", "stream checkpoint chunked-loss")
def adapters_in_a_loop_that_keeps_the_cache():
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    model = WithLabels(peft.get_peft_model(llama(), config))
    return train(model, lambda: tokens(4, 64), loss=lambda loss: loss)


@case("accumulate=4", "checkpoint", "accumulate=2 checkpoint chunked-loss", "evaluation-batch=2")
def the_trainer_with_masked_labels():
    def example():
        ids = torch.randint(3, 1100, (24,))
        return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(24) < 0.4, -100)}

    model, data = llama(), [example() for _ in range(22)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "optim": "sgd"}
        settings = TrainingArguments(folder, learning_rate=0.1, save_strategy="no", **options)
        trainer = Trainer(model, settings, train_dataset=data)
        loss = trainer.train().training_loss
        return loss, model.state_dict(), trainer.predict(data[:6]).predictions[0][0]


@case("accumulate=2")
def the_trainer_with_a_model_that_takes_its_batchs_mean():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model = BertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(99, (6,)), "labels": index % 2} for index in range(20)]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, learning_rate=0.1, save_strategy="no", optim="sgd")
        return Trainer(
            model, settings, train_dataset=data
        ).train().training_loss, model.state_dict()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch, _):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@case("accumulate=4")
def lightning_with_a_limit_of_batches():
    model, data = Regression(), TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, limit_train_batches=5, devices=1, **quiet)
    trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True))
    return model.state_dict(), trainer.global_step


@case("split=2", "slicing")
def an_autoencoder():
    kinds = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    # diffusers imports this class only now, after the remedy has been installed.
    model = diffusers.AutoencoderKL(block_out_channels=(32, 32), **kinds).to(device()).eval()
    with torch.no_grad():
        return model.decode(rows(70, 4, 12, 12)).sample

"""Notebook cells that serve pretrained models, for the tests and the benchmark."""

from support import download_from_hub

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_CELL = """
    from tokenizers.decoders import DecodeStream
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
    class Chat:
        def __init__(self, weights):
            self.tokenizer = AutoTokenizer.from_pretrained(weights)
            self.model = AutoModelForCausalLM.from_pretrained(weights, dtype="float32").requires_grad_(False)
        @cg.serve.chat
        def chat(self, messages, max_tokens: int = 64):
            prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            ids, cache, decoder = prompt.input_ids, DynamicCache(), DecodeStream(skip_special_tokens=True)
            for _ in range(max_tokens):
                ids = self.model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
                if ids.item() == self.tokenizer.eos_token_id:
                    return
                yield decoder.step(self.tokenizer.backend_tokenizer, ids.item()) or ""
            yield {"finish_reason": "length"}
"""


def download_model(name):
    return download_from_hub(
        name, "*config*.json", "modules.json", "*token*.json", "*.txt", "vocab.json", "model.safetensors"
    )

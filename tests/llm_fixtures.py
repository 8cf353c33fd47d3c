"""Tiny random generative models, and a mock of an OpenAI-compatible server on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHAT_TEMPLATE = (
    "User: {% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} Bot:"
)


def make_tiny_generative_models(causal_model, output_directory):
    """Save an encoder-decoder and a vision-language model with the tokenizer of `causal_model`. Return all paths."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(causal_model)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    torch.manual_seed(0)
    t5_config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    transformers.T5ForConditionalGeneration(t5_config).save_pretrained(output_directory / "encoder_decoder")
    tokenizer.save_pretrained(output_directory / "encoder_decoder")

    text_config = transformers.AutoConfig.from_pretrained(causal_model, vocab_size=len(tokenizer))
    vision_config = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(
        text_config=text_config, vision_config=vision_config, image_token_index=len(tokenizer) - 1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(output_directory / "vision_language")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(output_directory / "vision_language")
    paths = {name: str(output_directory / name) for name in ("encoder_decoder", "vision_language")}
    return {"causal": causal_model, **paths}


def make_completion(content):
    """Return the status and body of a chat completion with `content`."""
    return 200, json.dumps({"choices": [{"index": 0, "message": {"role": "assistant", "content": content}}]})


def answer_with_last_option(body):
    """Choose the option that is last in alphabetical order, at whichever letter the request `body` has it."""
    content = json.loads(body)["messages"][0]["content"]
    prompt = content if isinstance(content, str) else content[-1]["text"]
    return make_completion(max(re.findall(r"^([A-Z])\. (.*)", prompt, re.MULTILINE), key=lambda match: match[1])[0])


class _MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        self.server.authorizations.add(self.headers["Authorization"])
        status, response = self.server.respond(body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Location", f"{self.server.url}/moved")
            self.end_headers()
            self.wfile.write(response.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_mock_llm():
    """Yield a server that records request `bodies` and `authorizations`, and answers with its `respond` function."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _MockHandler, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    server.bodies = []
    server.authorizations = set()
    server.respond = answer_with_last_option
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()

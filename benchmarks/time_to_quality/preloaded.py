"""What the server that forks the workers imports once, so that none of them has to."""

from peft import LoraConfig
from transformers import BertModel

from benchmarks.time_to_quality import ours, peers

__all__ = ["BertModel", "LoraConfig", "ours", "peers"]

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="lookonce",
    version="0.1.0",
    description="Reinforcement learning for vision-language models that computes each image and prompt once per group",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["conf*", "recipe*", "trainer*", "workers*"]),
    package_data={
        "conf": ["*.yaml", "*/*.yaml", "*.bash", "*.jinja"],
        "recipe": ["*.yaml", "*/README.md"],
        "trainer.report": ["templates/*"],
    },
    include_package_data=False,
    entry_points={"console_scripts": ["lookonce = trainer.cli.main:main"]},
    install_requires=[
        "datasets>=5.2,<6",
        "huggingface-hub>=1.31",
        "hydra-core>=1.3,<1.4",
        "jinja2>=3.1,<4",
        "markupsafe>=2",
        "math-verify>=0.9,<0.10",
        "numpy>=2",
        "omegaconf>=2.3,<3",
        "openai>=2.8,<4",
        "peft>=0.21,<0.23",
        "pillow>=11",
        "pint>=0.24,<0.27",
        "psutil>=6",
        "pyarrow>=24",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "ray>=2.61,<3",
        "safetensors>=0.8",
        "tokenizers>=0.23",
        "torch>=2.11,<2.15",
        "torchvision>=0.26,<0.30",
        "tqdm>=4.66",
        "transformers>=5.17,<5.20",
        "xxhash>=3",
    ],
    extras_require={
        # The two engines pin different versions of PyTorch, so their extras exclude each other.
        "vllm": ["vllm==0.34.0"],
        "sglang": ["sglang==0.5.23"],
        # vllm-ascend pins a PyTorch that is too old for the trainer, and gets an environment of its own.
        "npu": ["torch-npu>=2.11,<2.15"],
        "fla": ["fla-core>=0.6.2,<0.7"],  # The kernels of flash-linear-attention, for Qwen3.5 on a GPU.
        "megatron": ["megatron-core==0.16.1"],
        "wandb": ["wandb>=0.32,<0.33"],
        "swanlab": ["swanlab>=0.10.7,<0.11"],
        "tensorboard": ["tensorboard>=2.22,<3"],
        "video": ["av>=14"],
        "smolvlm2": ["num2words>=0.5.14"],  # Its processor does not load without.
        "bertscore": ["bert-score>=0.3.13"],
        "radcliq": ["bert-score>=0.3.13", "f1chexbert==0.0.2", "radgraph==0.1.18"],
    },
)

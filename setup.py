import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
PLOTS = ["plotly>=6.3"]
EXAMPLES = ["scikit-learn>=1.6", "matplotlib>=3.9", *PLOTS]

setup(
    name="keras-revopt",
    version=re.search(r'__version__ = "(.+)"', (HERE / "keras_revopt/__init__.py").read_text())[1],
    description="Reversible optimizers, hypergradients and Bayesian search for Keras",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["keras_revopt", "keras_revopt.*"]),
    package_data={"keras_revopt": ["py.typed"], "keras_revopt.analysis": ["*.css", "*.js"]},
    install_requires=[
        # The package reaches into private parts of these three, so each is held to a tested series.
        "tensorflow>=2.22,<2.23",
        "keras>=3.16,<3.17",
        "keras-tuner>=1.4.8,<1.5",
        "tensorflow-probability[tf]>=0.25",
        "numpy>=2.0,<2.5",  # TensorFlow 2.22 fails to import beside the newest
        "scipy>=1.15",
        "rich>=13.7",
        "threadpoolctl>=3.5",
        "wrapt>=1.16",
        "grpcio",
        "tensorboard>=2.20",  # keras-tuner imports it in every trial
        "setuptools>=70",  # TensorFlow Probability imports its distutils
    ],
    extras_require={
        "plots": PLOTS,
        "examples": EXAMPLES,
        "tests": [
            *EXAMPLES,
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "pandas",
            "distributed",
            "playwright",
        ],
    },
    entry_points={"console_scripts": ["keras-revopt = keras_revopt.cli:main"]},
    classifiers=["Programming Language :: Python :: 3", "Typing :: Typed"],
)

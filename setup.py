"""Hand the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
package = parser["DEFAULT"]
pictures = [f"**/*.{kind}" for kind in ("gif", "jpg", "png", "svg")]

setup(
    name=package["name"],
    version=package["version"],
    description=package["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license=package["license"],
    python_requires=package["python_requires"],
    packages=[*find_packages(include=["vibus", "vibus.*"]), "vibus.nbs", "vibus.docs"],
    # What `vibus notebooks` writes out, and the pictures that those notebooks may show.
    package_dir={"vibus.nbs": "nbs", "vibus.docs": "docs"},
    package_data={
        "vibus.nbs": ["experiment.ipynb", "sweep.ipynb", "tutorials/**/*", *pictures],
        "vibus.docs": pictures,
    },
    install_requires=package["requirements"].strip().splitlines(),
    extras_require={"dev": package["dev_requirements"].strip().splitlines()},
    entry_points={"console_scripts": package["console_scripts"].strip().splitlines()},
)

#!/bin/sh
# Builds the wheel, installs it under build/python, and checks it.
#
#   scripts/python-tests.sh [test] [PYTEST ARGUMENTS]   runs the test suite
#   scripts/python-tests.sh types                       runs mypy
#   scripts/python-tests.sh run ARGUMENTS               runs Python with the wheel installed
#
# It takes the PyTorch that $PYTHON (python3) can import. If there is none, it installs one in .venv,
# with python/tests/requirements.txt. Without those packages the tests of shunter.models skip.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
build=$PWD/build/python

has() { "$python" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "$@"; }

if ! has torch; then
	[ -x .venv/bin/python ] || "$python" -m venv .venv
	python=$PWD/.venv/bin/python
	has torch trl || "$python" -m pip install torch --requirement python/tests/requirements.txt
fi

# Missing tools go in a folder of their own, which leaves the environment as it was.
tools=$build/tools-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
export PYTHONPATH="$tools${PYTHONPATH:+:$PYTHONPATH}"
need() {
	for tool; do
		has "$tool" || "$python" -m pip install --quiet --upgrade --target "$tools" "$tool"
	done
}

install_wheel() {
	need hatchling numpy
	rm -rf "$build/wheel" "$build/site"
	"$python" -m hatchling build --target wheel --directory "$build/wheel"
	SHUNTER_TEST_WHEEL=$(echo "$build"/wheel/*.whl)
	"$python" -m pip install --quiet --no-index --root-user-action ignore --target "$build/site" "$SHUNTER_TEST_WHEEL"
	# Python reads .pth files only in site folders.
	echo 'import os, site; site.addsitedir(os.path.dirname(__file__))' >"$build/site/sitecustomize.py"
	export PYTHONPATH="$build/site:$PYTHONPATH" SHUNTER_REPLACE_DEEP_EP=1 SHUNTER_TEST_WHEEL
}

case ${1:-} in
types)
	need hatchling mypy numpy
	exec "$python" -m mypy
	;;
run)
	shift
	install_wheel
	exec "$python" "$@"
	;;
test) shift ;;
esac
need pytest
install_wheel
exec "$python" -m pytest "$@"

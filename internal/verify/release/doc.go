// Package release holds only tests. They check that the programs and files of earlier
// releases still work.
//
// Each folder of testdata has a release's examples, copied unchanged, and files that
// its own build wrote. Never edit them. python/tests/test_release.py runs the Python examples.
package release

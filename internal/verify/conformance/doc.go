// Package conformance holds only tests. They drive the engine and compare every
// byte that it writes, and the bytes around those, with package reference.
//
// The same tests run on each code path: avx512, avx2, portable, hopper and ampere.
// The last two use a GPU if the machine has a CUDA driver, and else the emulator.
// The test binary needs no other file, and starts itself for ranks that are
// processes. Sub-tests are named so that -run can pick among them:
//
//	TestCalls/PATH/TEAM/TOPIC
//	TestFailures/PATH/TOPIC
//	TestGraphs/PATH/TEAM
//	TestHeaps/PATH
//	TestOverflow/PATH
//
// Cases follow from a seed, which -seed changes, and -cases multiplies their
// number. The later tiers of SHUNTER_TEST_TIER add cases and larger teams. Nodes talk
// over loopback, by SHUNTER_TRANSPORT or else by TCP.
package conformance

//go:build race

package shunter_test

const raced = true

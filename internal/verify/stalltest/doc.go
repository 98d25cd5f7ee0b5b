// Package stalltest stalls real groups, with ranks that are late, absent, frozen or
// killed and with links that are cut, and checks what every rank is told. It holds
// only tests.
package stalltest

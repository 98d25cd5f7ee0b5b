// Package driver binds the CUDA driver, libcuda.so.1, from CUDA 12.4 on. It
// needs neither cgo nor a CUDA toolkit to build.
//
// Call Load, pick a Device and Open it. The Context that results carries every
// other call, each of which must lie between its Enter and Leave.
package driver

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

const (
	libraryName   = "libcuda.so.1"
	oldestVersion = 12040
)

// Load's error wraps one of these when the machine has no GPU to offer.
var (
	ErrNoDriver = errors.New("no CUDA driver")
	ErrNoDevice = errors.New("no CUDA device")
)

var library struct {
	once    sync.Once
	err     error
	version int32
}

// Load opens and starts the driver. Only the first call acts, and later ones
// return its result. No other function may be called unless Load succeeded.
//
// The defaults are environment variables for the driver. They never replace a
// value that is set, do not reach children started through os/exec, and come
// too late if something else in the process has started the driver.
func Load(defaults map[string]string) error {
	library.once.Do(func() { library.err = load(defaults) })
	return library.err
}

// Version returns the newest CUDA version that the driver supports.
func Version() (major, minor int) {
	return int(library.version / 1000), int(library.version % 1000 / 10)
}

func load(defaults map[string]string) error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("%w: CUDA does not run on %s", ErrNoDriver, runtime.GOOS)
	}
	// The text of a failed dlopen belongs to the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for name, value := range defaults {
		if err := setDefault(name, value); err != nil {
			return err
		}
	}
	handle, err := purego.Dlopen(libraryName, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("%w: %w; install NVIDIA's driver, or start the container with access to the GPUs", ErrNoDriver, err)
	}
	if err := bind(handle); err != nil {
		return err
	}
	err = cuInit.call(0)
	switch {
	case HasCode(err, codeNoDevice):
		return fmt.Errorf("%w: %w; check nvidia-smi and CUDA_VISIBLE_DEVICES", ErrNoDevice, err)
	case HasCode(err, codeStubLibrary):
		return fmt.Errorf("%w: %w; take the toolkit's stubs directory out of LD_LIBRARY_PATH", ErrNoDriver, err)
	}
	return err
}

// bind finds every symbol. It blames the driver's age before a missing symbol,
// since the one explains the other.
func bind(handle uintptr) error {
	var missing []string
	for _, s := range symbols {
		var err error
		if s.address, err = purego.Dlsym(handle, s.name); err != nil && !s.optional {
			missing = append(missing, s.name)
		}
	}
	if cuDriverGetVersion.address != 0 {
		if err := cuDriverGetVersion.call(uintptr(unsafe.Pointer(&library.version))); err != nil {
			return fmt.Errorf("%w: %w", ErrNoDriver, err)
		}
		if major, minor := Version(); library.version < oldestVersion {
			return fmt.Errorf("the NVIDIA driver supports CUDA %d.%d, but 12.4 is needed; install driver 550 or later", major, minor)
		}
	}
	if missing != nil {
		return fmt.Errorf("%s lacks %v; reinstall NVIDIA's driver", libraryName, missing)
	}
	return nil
}

// setDefault goes to the C library, because Go's copy of the environment misses
// what a host program such as Python has set since Go started.
func setDefault(name, value string) error {
	setenv, err := purego.Dlsym(purego.RTLD_DEFAULT, "setenv")
	if err != nil {
		return fmt.Errorf("set %s: %w", name, err)
	}
	cName, cValue := cString(name), cString(value)
	if r, _, _ := purego.SyscallN(setenv, uintptr(unsafe.Pointer(cName)), uintptr(unsafe.Pointer(cValue)), 0); int32(r) != 0 {
		return fmt.Errorf("cannot set the environment variable %q", name)
	}
	return nil
}

func cString(s string) *byte { return &append([]byte(s), 0)[0] }

// A symbol is one of the driver's functions.
type symbol struct {
	name     string
	arity    int
	optional bool
	address  uintptr
}

// invoke allocates nothing if args is already on the heap.
func (s *symbol) invoke(args []uintptr) Code {
	if len(args) != s.arity {
		panic("driver: wrong number of arguments for " + s.name)
	}
	r, _, _ := purego.SyscallN(s.address, args...)
	return Code(int32(r))
}

// call is for calls that may allocate. A pointer that is converted to uintptr
// in the argument list itself moves to the heap and lives until the call ends.
//
//go:uintptrescapes
func (s *symbol) call(args ...uintptr) error { return s.check(s.invoke(args)) }

// A Code is a CUresult.
type Code int32

// An Error is a driver call that failed.
type Error struct {
	Call string // The function, such as cuMemAlloc_v2.
	Code Code
	Name string // The code's name, such as CUDA_ERROR_OUT_OF_MEMORY.
	Text string // The driver's description of the code.
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s: %s (%s, %d)", e.Call, e.Text, e.Name, e.Code)
}

// HasCode reports whether err is or wraps an Error with the given code.
func HasCode(err error, code Code) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Code == code
}

func (s *symbol) check(code Code) error {
	if code == 0 {
		return nil
	}
	return &Error{Call: s.name, Code: code, Name: describe(cuGetErrorName, code), Text: describe(cuGetErrorString, code)}
}

func describe(s *symbol, code Code) string {
	var text *byte
	if s.address != 0 {
		purego.SyscallN(s.address, uintptr(code), uintptr(unsafe.Pointer(&text)))
	}
	if text == nil {
		return "unknown"
	}
	return unix.BytePtrToString(text)
}

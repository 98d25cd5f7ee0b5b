package driver

import (
	"fmt"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Module is compiled code on one GPU.
type Module uintptr

// A Function is a kernel that takes one struct by value.
type Function struct {
	handle     uintptr
	name       string
	paramBytes int // Zero if the driver does not say.
}

// LoadModule compiles PTX for the GPU. A failure carries the compiler's log.
func (c *Context) LoadModule(ptx string) (Module, error) {
	log := new([8192]byte)
	var pinner runtime.Pinner
	pinner.Pin(log)
	defer pinner.Unpin()
	options := [...]int32{jitErrorLog, jitErrorLogBytes}
	values := [...]uintptr{uintptr(unsafe.Pointer(log)), uintptr(len(log))}
	var m Module
	err := cuModuleLoadDataEx.call(uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(cString(ptx))),
		uintptr(len(options)), uintptr(unsafe.Pointer(&options)), uintptr(unsafe.Pointer(&values)))
	if text := strings.TrimSpace(unix.ByteSliceToString(log[:])); err != nil && text != "" {
		return 0, fmt.Errorf("%w: %s", err, text)
	}
	return m, err
}

// UnloadModule frees a module and its functions. It may wait for the whole GPU.
func (c *Context) UnloadModule(m Module) error { return c.call(cuModuleUnload, uintptr(m)) }

// Function finds a kernel and loads it now. Left to the first launch, loading
// could wait for a running kernel, which might be waiting for that launch.
func (c *Context) Function(m Module, name string) (Function, error) {
	f := Function{name: name}
	err := cuModuleGetFunction.call(uintptr(unsafe.Pointer(&f.handle)), uintptr(m), uintptr(unsafe.Pointer(cString(name))))
	if err == nil && cuFuncLoad.address != 0 {
		err = c.call(cuFuncLoad, f.handle)
	}
	if err != nil {
		return Function{}, f.blame(err)
	}
	if cuFuncGetParamInfo.address != 0 && c.invoke(cuFuncGetParamInfo, f.handle, 0, c.result(0), c.result(1)) == 0 {
		f.paramBytes = int(c.out[1])
	}
	return f, nil
}

func (f Function) blame(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("kernel %s: %w", f.name, err)
}

// SetMaxDynamicShared lets launches of f ask for more than 48 KB of shared
// memory. With f's static shared memory, bytes must fit Properties.SharedBytes.
func (c *Context) SetMaxDynamicShared(f Function, bytes int) error {
	return f.blame(c.call(cuFuncSetAttribute, f.handle, functionMaxShared, uintptr(bytes)))
}

// Launch queues a kernel. It copies params, which are the bytes of the kernel's
// struct, and refuses them unless the sizes agree.
func (c *Context) Launch(f Function, blocks, threads, sharedBytes int, s Stream, params []byte) error {
	if err := c.stage(f, params); err != nil {
		return err
	}
	return f.blame(c.call(cuLaunchKernel, f.handle, uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		uintptr(sharedBytes), uintptr(s), address(&c.pointers), 0))
}

// LaunchDependent is Launch for a kernel that may start before the previous
// kernel in the stream has ended. It is only for code built for Hopper or later
// that calls ptx::await_predecessor.
func (c *Context) LaunchDependent(f Function, blocks, threads, sharedBytes int, s Stream, params []byte) error {
	if err := c.stage(f, params); err != nil {
		return err
	}
	c.attribute = launchAttribute{id: launchDependent, allowed: 1}
	c.config = launchConfig{
		gridX: uint32(blocks), gridY: 1, gridZ: 1,
		blockX: uint32(threads), blockY: 1, blockZ: 1,
		sharedBytes: uint32(sharedBytes), stream: s,
		attributes: address(&c.attribute), numAttributes: 1,
	}
	return f.blame(c.call(cuLaunchKernelEx, address(&c.config), f.handle, address(&c.pointers), 0))
}

func (c *Context) stage(f Function, params []byte) error {
	if len(params) > MaxParamBytes {
		return fmt.Errorf("kernel %s: its parameters take %d bytes, and the limit is %d", f.name, len(params), MaxParamBytes)
	}
	if f.paramBytes != 0 && len(params) != f.paramBytes {
		return fmt.Errorf("kernel %s takes %d bytes of parameters, not %d: the Go and CUDA structs differ", f.name, f.paramBytes, len(params))
	}
	copy(c.params[:], params)
	c.pointers[0] = address(&c.params)
	return nil
}

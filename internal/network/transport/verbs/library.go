package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// library holds the addresses of libibverbs' functions.
type library struct {
	getDeviceList, freeDeviceList, getDeviceName, openDevice, closeDevice uintptr
	forkInit, queryPort, allocPD, deallocPD, regMR, deregMR               uintptr
	createChannel, destroyChannel, getCQEvent, ackCQEvents                uintptr
	createCQ, destroyCQ                                                   uintptr
	createQP, modifyQP, destroyQP, getAsyncEvent, ackAsyncEvent           uintptr
	statusText, eventText, errnoLocation                                  uintptr
	// Old libraries lack these, which are then zero.
	regMRIova2, regDmabufMR, queryECE, setECE uintptr
	// These are libmlx5's, and zero without a recent one.
	dataDirectPath, regDataDirectMR uintptr
}

var load = sync.OnceValues(func() (*library, error) { return loadFrom("libibverbs.so.1") })

func loadFrom(name string) (*library, error) {
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%w; install rdma-core (on Debian, libibverbs1 and ibverbs-providers)", err)
	}
	l := new(library)
	for symbol, target := range map[string]*uintptr{
		"ibv_get_device_list": &l.getDeviceList, "ibv_free_device_list": &l.freeDeviceList,
		"ibv_get_device_name": &l.getDeviceName, "ibv_open_device": &l.openDevice, "ibv_close_device": &l.closeDevice,
		"ibv_fork_init": &l.forkInit, "ibv_query_port": &l.queryPort,
		"ibv_alloc_pd": &l.allocPD, "ibv_dealloc_pd": &l.deallocPD, "ibv_reg_mr": &l.regMR, "ibv_dereg_mr": &l.deregMR,
		"ibv_create_comp_channel": &l.createChannel, "ibv_destroy_comp_channel": &l.destroyChannel,
		"ibv_get_cq_event": &l.getCQEvent, "ibv_ack_cq_events": &l.ackCQEvents,
		"ibv_create_cq": &l.createCQ, "ibv_destroy_cq": &l.destroyCQ,
		"ibv_create_qp": &l.createQP, "ibv_modify_qp": &l.modifyQP, "ibv_destroy_qp": &l.destroyQP,
		"ibv_get_async_event": &l.getAsyncEvent, "ibv_ack_async_event": &l.ackAsyncEvent,
		"ibv_wc_status_str": &l.statusText, "ibv_event_type_str": &l.eventText, "__errno_location": &l.errnoLocation,
	} {
		if *target, err = purego.Dlsym(handle, symbol); err != nil {
			return nil, fmt.Errorf("%s is not a usable libibverbs: %w", name, err)
		}
	}
	l.regMRIova2, _ = purego.Dlsym(handle, "ibv_reg_mr_iova2")
	l.regDmabufMR, _ = purego.Dlsym(handle, "ibv_reg_dmabuf_mr")
	l.queryECE, _ = purego.Dlsym(handle, "ibv_query_ece")
	l.setECE, _ = purego.Dlsym(handle, "ibv_set_ece")
	if mlx5, err := purego.Dlopen("libmlx5.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL); err == nil {
		l.dataDirectPath, _ = purego.Dlsym(mlx5, "mlx5dv_get_data_direct_sysfs_path")
		l.regDataDirectMR, _ = purego.Dlsym(mlx5, "mlx5dv_reg_dmabuf_mr")
	}
	// On old kernels this keeps a fork from taking pages away from the NIC. It
	// fails if the process has registered memory already, which cannot be helped.
	call(l.forkInit)
	return l, nil
}

// call runs a C function. It is for set-up, since its arguments escape.
//
//go:uintptrescapes
func call(fn uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(fn, args...)
	return result
}

// create calls a function that returns an object, or null and sets errno.
//
//go:uintptrescapes
func (l *library) create(fn uintptr, args ...uintptr) (uintptr, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := at[int32](call(l.errnoLocation))
	*errno = 0
	if object := call(fn, args...); object != 0 {
		return object, nil
	}
	return 0, cmp.Or(unix.Errno(*errno), unix.EIO)
}

// status converts the result of a function that returns 0 or an error number.
func status(result uintptr) error {
	if code := int32(result); code != 0 {
		return unix.Errno(max(code, -code))
	}
	return nil
}

// caller makes the calls of the data path, and allocates nothing. Any pointer
// among the arguments must point into a heap object that outlives the call.
type caller struct{ args [3]uintptr }

func (c *caller) call(fn, a0, a1, a2 uintptr) uintptr {
	c.args = [3]uintptr{a0, a1, a2}
	result, _, _ := purego.SyscallN(fn, c.args[:]...)
	return result
}

// addressOf returns the address of a field of a heap object.
func addressOf[T any](field *T) uintptr { return uintptr(unsafe.Pointer(field)) }

func at[T any](address uintptr) *T { return mem.At[T](mem.Addr(address)) }

func text(address uintptr) string { return unix.BytePtrToString(at[byte](address)) }

// advise adds the usual cure to an error from opening a device or making one of
// its objects, all of which lock memory.
func advise(err error) error {
	var limit unix.Rlimit
	limited := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur < unix.RLIM_INFINITY
	return adviseWithLimit(err, limited, limit.Cur)
}

func adviseWithLimit(err error, limited bool, limitBytes uint64) error {
	switch {
	case limited && (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limitBytes == 0):
		return fmt.Errorf("%w; the locked-memory limit is %d bytes, and each port counts the heap once: raise it with `ulimit -l unlimited`, or in a container with --ulimit memlock=-1 or the capability IPC_LOCK", err, limitBytes)
	case errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOENT):
		return fmt.Errorf("%w; this user must be able to read and write /dev/infiniband/uverbs*, and a container needs --device /dev/infiniband", err)
	case errors.Is(err, unix.ENOMEM):
		return err // It may be the NIC that has run out.
	}
	return limits.Explain(err)
}

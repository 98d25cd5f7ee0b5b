package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
)

// gpu is one that this process sees.
type gpu struct {
	driver.Properties
	// noAccess are the GPUs whose memory it cannot use.
	noAccess []int
}

func (e *checker) checkGPUs() {
	if e.settings.Device == device.CPU {
		e.note("gpu", "the variables choose the CPU, so no GPU was checked")
		return
	}
	err := cuda.Load(false)
	if err == nil {
		e.gpus, err = listGPUs()
	}
	module := e.attribute("module/nvidia/version")
	switch {
	case errors.Is(err, cuda.ErrNoGPU) && module == "" && e.settings.Device != device.CUDA:
		e.note("gpu", "there is none, so jobs run on the CPU")
	case errors.Is(err, cuda.ErrNoGPU):
		e.warn("gpu", err.Error(), "See that nvidia-smi lists a GPU here; Docker needs --gpus all. SHUNTER_DEVICE=cpu does without.")
	case err != nil:
		e.warn("driver", err.Error(), "Install NVIDIA's driver 550 or later, and reboot; with NVSwitch, start nvidia-fabricmanager. SHUNTER_DEVICE=cpu does without.")
	default:
		major, minor := driver.Version()
		version := fmt.Sprintf("%s, for CUDA %d.%d", cmp.Or(module, "of unknown version"), major, minor)
		e.own.Alike["the NVIDIA driver"] = version
		e.note("driver", "NVIDIA "+version)
		e.judgeGPUs()
	}
}

func listGPUs() ([]gpu, error) {
	n, err := driver.DeviceCount()
	if err != nil {
		return nil, err
	}
	gpus, devices := make([]gpu, n), make([]driver.Device, n)
	for i := range gpus {
		if devices[i], err = driver.GetDevice(i); err != nil {
			return nil, err
		}
	}
	for i, d := range devices {
		if gpus[i].Properties, err = d.Properties(); err != nil {
			return nil, err
		}
		for j, peer := range devices {
			if can, err := d.CanAccessPeer(peer); err != nil {
				return nil, err
			} else if !can {
				gpus[i].noAccess = append(gpus[i].noAccess, j)
			}
		}
	}
	return gpus, nil
}

const peerFix = "Look at nvidia-smi topo -p2p r. Show each process all the host's GPUs, turn MIG off, and on PCIe turn off ACS and the IOMMU."

func (e *checker) judgeGPUs() {
	var models []string
	numbers, reachable := map[string][]int{}, true
	for i, g := range e.gpus {
		model := fmt.Sprintf("%s, compute capability %d.%d, %d SMs", g.Name, g.Major, g.Minor, g.SMs)
		if !slices.Contains(models, model) {
			models = append(models, model)
		}
		numbers[model] = append(numbers[model], i)
		if g.Major < 8 || !g.VMM || !g.POSIXFD || !g.Pools {
			e.warn("gpu", fmt.Sprintf("GPU %d, %s, is below compute capability 8.0 or cannot share its memory", i, g.Name),
				"Leave it out of CUDA_VISIBLE_DEVICES, or set SHUNTER_DEVICE=cpu.")
		}
		if len(g.noAccess) > 0 {
			reachable = false
			e.warn("peers", fmt.Sprintf("GPU %d has no peer access to GPU %s, so rows between them go through host memory", i, spans(g.noAccess)), peerFix)
		}
		e.checkWidth("gpu", fmt.Sprint("GPU ", i), g.PCIBusID)
	}
	for _, model := range models {
		e.note("gpu", fmt.Sprintf("GPU %s: %s", spans(numbers[model]), model))
	}
	if reachable && len(e.gpus) > 1 {
		e.note("peers", fmt.Sprintf("the driver reports peer access between all %d GPUs", len(e.gpus)))
	}
}

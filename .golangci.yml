version: "2"
run:
  allow-parallel-runners: true
linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
  settings:
    # These rules are the direction of imports. Tests may import anything.
    depguard:
      rules:
        # The operating system is the lowest layer.
        sys:
          list-mode: lax
          files: ["**/internal/sys/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/sys
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: sys imports only sys
        # The protocol is pure logic. Only the generator of the kernels' header writes a file.
        protocol:
          list-mode: lax
          files: ["**/internal/protocol/**", "!**/layout/gen/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/protocol
            - github.com/shunter-ep/shunter/internal/sys/mem
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: protocol imports only protocol and sys/mem
            - pkg: os
              desc: protocol does no I/O
            - pkg: net
              desc: protocol does no I/O
            - pkg: syscall
              desc: protocol does no I/O
            - pkg: golang.org/x/sys
              desc: protocol does no I/O
        # The next four layers do not import each other. The engine joins them.
        device:
          list-mode: lax
          files: ["**/internal/device/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/device
            - github.com/shunter-ep/shunter/internal/protocol
            - github.com/shunter-ep/shunter/internal/sys
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: device imports only device, protocol and sys
        control:
          list-mode: lax
          files: ["**/internal/control/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/control
            - github.com/shunter-ep/shunter/internal/protocol
            - github.com/shunter-ep/shunter/internal/sys
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: control imports only control, protocol and sys
        observe:
          list-mode: lax
          files: ["**/internal/observe/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/observe
            - github.com/shunter-ep/shunter/internal/protocol
            - github.com/shunter-ep/shunter/internal/sys
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: observe imports only observe, protocol and sys
        # The one exception is the handshake, which the TCP transport shares with the control plane.
        network:
          list-mode: lax
          files: ["**/internal/network/**", "!**/transporttest/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/network
            - github.com/shunter-ep/shunter/internal/control/auth
            - github.com/shunter-ep/shunter/internal/protocol
            - github.com/shunter-ep/shunter/internal/sys
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: network imports only network, control/auth, protocol and sys
        # Nothing inside imports the Go API, which is built on it.
        internal:
          list-mode: lax
          files: ["**/internal/**", "!**/testdata/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: internal packages use the engine, not the Go API
        # A program that uses the library links neither the commands nor the test machinery.
        library:
          list-mode: lax
          files: ["$all", "!**/cmd/shunter/**", "!**/internal/command/**", "!**/internal/verify/**", "!**/transporttest/**", "!$test"]
          deny:
            - pkg: github.com/shunter-ep/shunter/internal/command
              desc: only cmd/shunter imports the commands
            - pkg: github.com/shunter-ep/shunter/internal/verify
              desc: the test machinery is only for tests
            - pkg: github.com/shunter-ep/shunter/internal/device/cuda/emulator
              desc: the test machinery is only for tests
        # The bench and the soak check their results against the reference, and the doctor reads the list of variables.
        command:
          list-mode: lax
          files: ["**/internal/command/**", "**/cmd/shunter/**", "!$test"]
          allow:
            - github.com/shunter-ep/shunter/internal/verify/api
            - github.com/shunter-ep/shunter/internal/verify/reference
          deny:
            - pkg: github.com/shunter-ep/shunter/internal/verify
              desc: the test machinery is only for tests
            - pkg: github.com/shunter-ep/shunter/internal/device/cuda/emulator
              desc: the test machinery is only for tests
        # The reference shares no code with what it checks.
        reference:
          list-mode: lax
          files: ["**/internal/verify/reference/**", "!$test"]
          deny:
            - pkg: github.com/shunter-ep/shunter
              desc: the reference imports nothing of Shunter
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB,*rapid.T"
        - name: error-return
        - name: error-strings
        - name: indent-error-flow
        - name: receiver-naming
        - name: unused-parameter
        - name: var-naming
  exclusions:
    presets:
      - std-error-handling
    rules:
      # The engine names the embedded part that it uses, which shows who owns the state.
      - path: internal/engine/
        linters: [staticcheck]
        text: QF1008
formatters:
  enable:
    - gofmt

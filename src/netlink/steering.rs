//! The eBPF program that chooses a packet's transmit queue where the kernel has no skbedit.

use std::os::fd::{FromRawFd, OwnedFd};

use super::socket::Failure;
use crate::model::names::QUEUE_HANDLES;

const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_FUNC_CLONE_REDIRECT: i32 = 13;
const TC_ACT_UNSPEC: i32 = -1;
const TC_ACT_STOLEN: i32 = 4;

/// Places in `struct __sk_buff`.
const QUEUE_MAPPING: i16 = 12;
const PRIORITY: i16 = 32;
const IFINDEX: i16 = 40;
const SOCKET: i16 = 168;

const LOAD_WORD: u8 = 0x61;
const LOAD_POINTER: u8 = 0x79;
const STORE_WORD: u8 = 0x63;
const MOVE: u8 = 0xb7;
const ADD: u8 = 0x07;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_IF_LESS: u8 = 0xa5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// `struct bpf_insn`.
#[repr(C)]
struct Opcode(u8, u8, i16, i32);

/// The start of `union bpf_attr`.
#[repr(C)]
struct LoadRequest {
    kind: u32,
    length: u32,
    code: u64,
    licence: u64,
}

/// The filter's name, which is all that a dump tells of its program.
pub fn name(queues: u8) -> String {
    format!("qosctl-queues-{queues}")
}

pub fn queues_of(name: &str) -> Option<u8> {
    name.strip_prefix("qosctl-queues-")?.parse().ok()
}

fn program(queues: u8) -> Vec<Opcode> {
    let op = |code, to: u8, from: u8, offset, operand| {
        Opcode(code, if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from }, offset, operand)
    };
    let (result, packet, value, flags) = (0, 1, 2, 3);
    vec![
        // A socket remembers a queue, and the kernel prefers that. A copy of its packet has no socket.
        op(LOAD_POINTER, value, packet, SOCKET, 0),
        op(SKIP_IF_EQUAL, value, 0, 5, 0),
        op(LOAD_WORD, value, packet, IFINDEX, 0),
        op(MOVE, flags, 0, 0, 0),
        op(CALL, 0, 0, 0, BPF_FUNC_CLONE_REDIRECT),
        op(MOVE, result, 0, 0, TC_ACT_STOLEN),
        op(EXIT, 0, 0, 0, 0),
        op(LOAD_WORD, value, packet, PRIORITY, 0),
        op(SHIFT_RIGHT, value, 0, 0, 16),
        op(ADD, value, 0, 0, -i32::from(QUEUE_HANDLES)),
        op(SKIP_IF_LESS, value, 0, 1, queues.into()),
        op(MOVE, value, 0, 0, 0),
        // It passes for the queue that received the packet, which counts from one.
        op(ADD, value, 0, 0, 1),
        op(STORE_WORD, packet, value, QUEUE_MAPPING, 0),
        op(MOVE, result, 0, 0, TC_ACT_UNSPEC),
        op(EXIT, 0, 0, 0, 0),
    ]
}

pub fn load(queues: u8) -> Result<OwnedFd, Failure> {
    let code = program(queues);
    let request = LoadRequest {
        kind: BPF_PROG_TYPE_SCHED_CLS,
        length: code.len() as u32,
        code: code.as_ptr() as usize as u64,
        licence: c"".as_ptr() as usize as u64,
    };
    // SAFETY: the request, and all that it points to, outlive the call.
    match unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const request, size_of::<LoadRequest>()) } {
        ..0 => {
            Err(Failure { errno: nix::errno::Errno::last_raw(), reason: Some("no eBPF program can be loaded".into()) })
        }
        // SAFETY: the kernel has just made the descriptor.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as libc::c_int) }),
    }
}

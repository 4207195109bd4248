//! A prefill in a process of its own: how its pool is reached, and what its stop or death does.

use crate::engine::{Engine, QUIET, config, every_way_in_json};
use crate::oracle::{Shape, Spec, gqa, tp};
use crate::support::pool::Kind;
use kvferry::{Code, Config, Ending, Path, Report};
use rustix::process::{Pid, Signal};
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

const KIND: &str = "KVFERRY_TEST_PREFILL";

/// Pieces of 32 KiB, in more allocations than are handed over at once.
fn model() -> (Vec<Spec>, Shape) {
    (gqa(35, 8, 64), Shape { blocks: 6, axes: "block kv token head dim".into(), ..tp(1) })
}

/// The child's side: it offers each request that it reads, and then prints its address.
#[test]
#[ignore = "the other tests run it as their prefill"]
fn prefill() {
    let Ok(kind) = std::env::var(KIND) else { return };
    let (kind, settings): (Kind, String) = serde_json::from_str(&kind).unwrap();
    let mut engine = Engine::within(&[kind], &model().0, &model().1, &config(&settings));
    for request in std::io::stdin().lines() {
        engine.offer(&request.unwrap(), 48);
        println!("offered at {}", engine.address());
    }
}

struct Prefill(Child, Lines<BufReader<ChildStdout>>);

impl Prefill {
    fn new(kind: Kind) -> Self {
        Self::with(kind, "{}")
    }

    fn with(kind: Kind, settings: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "processes::prefill", "--ignored", "--nocapture"])
            .env(KIND, serde_json::to_string(&(kind, settings)).unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn offer(&mut self, request: &str) -> String {
        writeln!(self.0.stdin.as_ref().unwrap(), "{request}").unwrap();
        self.1.find_map(|line| Some(line.unwrap().split_once("offered at ")?.1.to_owned())).unwrap()
    }

    fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Prefill {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn decode(kind: Kind, config: &Config) -> Engine {
    Engine::within(&[kind], &model().0, &model().1, config)
}

fn report(prefill: &mut Prefill, mut decode: Engine) -> Report {
    decode.receive("r", &prefill.offer("r"), 0..48);
    let report = decode.ends(1, Ending::Received).remove(0).report;
    decode.assert_exact();
    report
}

/// Refuses this thread, and those that it starts, the call that a container's filter refuses.
fn forbid_tracing() {
    let rule = |code: u32, jump_if_not, k| libc::sock_filter { code: code as u16, jt: 0, jf: jump_if_not, k };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        rule(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_process_vm_readv as u32),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn each_kind_of_memory_takes_its_best_path_and_the_report_says_why() {
    let _turn = crate::support::gpu::turn();
    for (theirs, ours, path, why) in [
        (Kind::Shared, Kind::Ordinary, Path::Mapped, "loopback"),
        (Kind::Ordinary, Kind::Ordinary, Path::Direct, "not from kvferry.alloc"),
        (Kind::Gpu, Kind::Gpu, Path::Mapped, "loopback"),
        (Kind::GpuUnshareable, Kind::Gpu, Path::Packed, "no IPC handle"),
        (Kind::Gpu, Kind::Shared, Path::Packed, "in GPU memory and the receiver's in host memory"),
    ] {
        let report = report(&mut Prefill::new(theirs), decode(ours, &Config::default()));
        assert!(report.path == Some(path) && report.why.contains(why), "{theirs:?} to {ours:?}: {report:?}");
    }
}

#[test]
fn a_process_that_may_not_trace_its_peer_stages_or_maps_and_says_so() {
    let (mut ordinary, mut shared) = (Prefill::new(Kind::Ordinary), Prefill::new(Kind::Shared));
    let confined = move || {
        forbid_tracing();
        let staged = report(&mut ordinary, decode(Kind::Ordinary, &Config::default()));
        assert!(staged.path == Some(Path::Packed) && staged.why.contains("right to trace"), "{staged:?}");
        assert_eq!(report(&mut shared, decode(Kind::Ordinary, &Config::default())).path, Some(Path::Mapped));
        let source = ordinary.offer("forced");
        for (settings, words) in
            [(r#"{"path": "direct"}"#, "right to trace"), (r#"{"path": "mapped"}"#, "kvferry.alloc")]
        {
            let mut forced = decode(Kind::Ordinary, &config(settings));
            forced.receive("forced", &source, 0..48);
            forced.fails(Code::Unavailable, &["layers.0", words]);
            forced.assert_exact();
        }
    };
    std::thread::spawn(confined).join().unwrap();
}

#[test]
fn a_frozen_sender_neither_delays_a_cancel_nor_touches_its_blocks_and_a_dead_one_fails_the_rest() {
    for way in every_way_in_json().iter().map(ToString::to_string) {
        let (mut prefill, mut decode) = (Prefill::with(Kind::Shared, &way), decode(Kind::Ordinary, &config(&way)));
        let source = prefill.offer("r");
        decode.receive("never offered", &source, 0..48);
        crate::engine::eventually("linked", || !decode.ranks[0].agent.stats().links.is_empty());
        decode.receive("r", &source, 0..48);
        std::thread::sleep(std::time::Duration::from_micros(500));
        prefill.signal(Signal::STOP);
        decode.each(|agent| agent.cancel("r"));
        assert!(matches!(decode.ending(), Ending::Cancelled | Ending::Received));
        decode.ranks[0].fill("r", "the next request", 0..48);
        decode.ranks[0].accept_memory();
        prefill.signal(Signal::CONT);
        std::thread::sleep(QUIET);
        drop(prefill);
        decode.fails(Code::PeerLost, &[&source]);
        decode.assert_exact();
    }
}

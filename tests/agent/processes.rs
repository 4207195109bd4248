//! A prefill in a process of its own: how its pool is reached, and what its stop or death does. And `fork`.

use crate::child::{Model, Prefill};
use crate::engine::{Engine, PATIENCE, QUIET, config, eventually, every_way_in_json, transfer};
use crate::support::pool::Kind;
use kvferry::{Code, Config, Ending, Path, Report};
use rustix::process::Signal;

fn prefill(kind: Kind) -> Prefill {
    Prefill::new(Model::Wide, kind, "{}")
}

fn decode(kind: Kind, config: &Config) -> Engine {
    Model::Wide.engine(kind, config)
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
        let report = report(&mut prefill(theirs), decode(ours, &Config::default()));
        assert!(report.path == Some(path) && report.why.contains(why), "{theirs:?} to {ours:?}: {report:?}");
    }
}

#[test]
fn a_process_that_may_not_trace_its_peer_stages_or_maps_and_says_so() {
    let (mut ordinary, mut shared) = (prefill(Kind::Ordinary), prefill(Kind::Shared));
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
        let (mut prefill, mut decode) =
            (Prefill::new(Model::Wide, Kind::Shared, &way), decode(Kind::Ordinary, &config(&way)));
        let source = prefill.offer("r");
        decode.receive("never offered", &source, 0..48);
        eventually("linked", || !decode.ranks[0].agent.stats().links.is_empty());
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

#[test]
fn blocks_come_back_from_a_push_that_is_aborted_and_whose_prefill_then_dies() {
    for way in every_way_in_json().iter().filter(|way| way["mode"] == "write") {
        let rounds = if way["transport"] == "tcp" && way["path"] == "direct" { 100 } else { 2 };
        let mut decode = Model::Narrow.engine(Kind::Ordinary, &config(&way.to_string()));
        for round in 0..rounds {
            let mut prefill = Prefill::new(Model::Narrow, Kind::Ordinary, &way.to_string());
            let source = prefill.offer("r");
            decode.each(|agent| agent.hold("r", &source, PATIENCE).unwrap());
            eventually("linked", || !decode.ranks[0].agent.stats().links.is_empty());
            decode.receive("r", &source, 0..48);
            std::thread::sleep(std::time::Duration::from_micros(round * 5));
            decode.each(|agent| agent.cancel("r"));
            drop(prefill);
            decode.ending();
            decode.ranks[0].accept_memory();
            decode.ranks[0].free("r");
            eventually("unlinked", || decode.ranks[0].agent.stats().links.is_empty());
            decode.assert_exact();
        }
        let receives = decode.ranks[0].agent.stats().receives;
        assert_eq!((receives.live, receives.blocks, receives.ended.values().sum()), (0, 0, rounds));
    }
}

#[test]
fn a_forked_child_is_refused_and_leaves_its_parents_agents_alone() {
    let [mut prefill, mut decode] = [(); 2].map(|()| Model::Narrow.engine(Kind::Shared, &Config::default()));
    transfer(&mut prefill, &mut decode, "before", 0..48);
    prefill.offer("live", 48);
    let (agent, mut status) = (&prefill.ranks[0].agent, -1);
    // SAFETY: the child takes no lock but the allocator's, which glibc keeps sound, and ends without destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = agent.release("live", agent.address()).is_err_and(|error| error.code() == Code::Closed);
            agent.cancel("live");
            let inert = agent.poll(PATIENCE).is_none() && !agent.stats().healthy;
            agent.close();
            libc::_exit(i32::from(!(refused && inert)));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    decode.receive("live", &prefill.address(), 0..48);
    decode.ends(1, Ending::Received);
}

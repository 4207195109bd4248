//! UCX's reliable connections, on the two hosts and two isolated rails of `tests/roce-guest.sh`.

use super::{assert_says, engine, line, poster, rails, serve};
use crate::engine::{Engine, config, eventually};
use kvferry::Code;
use serde_json::{Value, json};

fn in_guest() -> bool {
    let in_guest = std::path::Path::new("/sys/class/infiniband/rxe_h1r1").exists();
    if !in_guest {
        crate::support::skipped(&format!("{}, which needs tests/roce-guest.sh", super::test_name()));
    }
    in_guest
}

fn host(host: u8, rails: &[u8], mut settings: Value) -> Engine {
    // An emulated processor takes seconds over a first connection.
    (settings["transport"], settings["peer_timeout"]) = ("roce".into(), 20.into());
    settings["adapters"] = rails.iter().map(|rail| format!("rxe_h{host}r{rail}")).collect();
    engine(&config(&settings.to_string()))
}

fn shell(line: &str) {
    assert!(std::process::Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}");
}

fn bytes_on_cables(rail: u8) -> u64 {
    let sent = |host| std::fs::read_to_string(format!("/sys/class/net/h{host}r{rail}/statistics/tx_bytes")).unwrap();
    [0, 1].map(|host| sent(host).trim().parse::<u64>().unwrap()).iter().sum()
}

#[test]
fn rails_pair_by_subnet_on_the_routable_gid_and_both_carry_bytes() {
    for mode in ["read", "write"].into_iter().filter(|_| in_guest()) {
        let settings = json!({"mode": mode, "traffic_class": 104});
        let (mut prefill, mut decode) = (host(0, &[0, 1], settings.clone()), host(1, &[1, 0], settings));
        assert_says(&line(&decode.ranks[0].agent), &["provider rc of UCX", "10.0.0.2", "10.1.0.2"]);
        let why = serve(&mut prefill, &mut decode, "first contact").why;
        assert_says(&why, &["rxe_h1r0:1 to rxe_h0r0:1", "rxe_h1r1:1 to rxe_h0r1:1"]);
        let before = [0, 1].map(bytes_on_cables);
        let bytes = serve(&mut prefill, &mut decode, "r").bytes;
        let moved = [0, 1].map(|rail| bytes_on_cables(rail) - before[usize::from(rail)]);
        assert!(moved[0] + moved[1] > bytes && moved.iter().all(|&moved| moved > bytes / 8), "{moved:?} of {bytes}");
    }
}

#[test]
fn ranks_on_different_rails_are_refused_when_they_first_meet() {
    if in_guest() {
        let (prefill, mut decode) = (host(0, &[0], json!({})), host(1, &[1], json!({})));
        decode.receive("r", &prefill.address(), 0..16);
        decode.fails(Code::Unreachable, &["rxe_h1r1:1 to rxe_h0r0:1", "doctor"]);
    }
}

#[test]
fn a_cut_cable_costs_no_request_and_is_used_once_it_is_mended() {
    for mode in ["read", "write"].into_iter().filter(|_| in_guest()) {
        let settings = json!({"mode": mode});
        let (mut prefill, mut decode) = (host(0, &[0, 1], settings.clone()), host(1, &[0, 1], settings));
        serve(&mut prefill, &mut decode, "before");
        shell("ip link set sw-h0r0 nomaster");
        serve(&mut prefill, &mut decode, "during");
        assert_eq!(rails(&decode).iter().map(|rail| rail.up).collect::<Vec<_>>(), [false, true]);
        shell("ip link set sw-h0r0 master rail0");
        eventually("back", || rails(&prefill)[0].up && rails(&decode)[0].up);
        let before = rails(poster(mode, &prefill, &decode))[0].bytes;
        serve(&mut prefill, &mut decode, "after");
        assert!(rails(poster(mode, &prefill, &decode))[0].bytes > before);
    }
}

/// The slow rail's writes reach the receiver long after they were repeated on the other, and their slots reused.
#[test]
fn a_write_that_a_switch_holds_back_never_lands() {
    if in_guest() {
        let settings = json!({"mode": "write", "staging_bytes": "256KiB"});
        let (mut prefill, mut decode) = (host(0, &[0, 1], settings.clone()), host(1, &[0, 1], settings));
        serve(&mut prefill, &mut decode, "before");
        shell("tc qdisc add dev sw-h1r0 root netem delay 12s");
        let (start, mut requests) = (std::time::Instant::now(), 0..);
        while start.elapsed().as_secs() < 30 {
            serve(&mut prefill, &mut decode, &format!("r{}", requests.next().unwrap()));
        }
        shell("tc qdisc del dev sw-h1r0 root");
        assert!(rails(&decode)[0].failures > 0);
    }
}

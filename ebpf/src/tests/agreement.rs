//! The numbers that both the C and the Rust spell out.

use crate::{Refusal, layout};

const MAPS_H: &str = include_str!("../../bpf/maps.h");

/// The value that `maps.h` gives an enumerator.
fn constant(name: &str) -> u32 {
    let (_, rest) = MAPS_H.split_once(&format!(" {name} = ")).expect(name);
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn the_refusals_are_in_the_same_order() {
    let list = MAPS_H.split_once("enum refusal {").unwrap().1.split_once('}').unwrap().0;
    let in_c: Vec<_> = list.split_whitespace().map(|name| name.replace(['_', ','], "")).collect();
    let mut in_rust = vec!["NOTREFUSED".to_owned()];
    in_rust.extend(Refusal::ALL.iter().map(|name| format!("REFUSED{name:?}").to_uppercase()));
    in_rust.push("REFUSALCOUNT".into());
    assert_eq!(in_c, in_rust);
}

#[test]
fn the_flags_and_limits_are_the_same() {
    macro_rules! agree {
        ($($name:ident),+) => {$(
            assert_eq!(layout::$name.try_into(), Ok(u64::from(constant(stringify!($name)))));
        )+};
    }
    agree!(MAX_RULES, MAX_UDP_RANGES, MAX_ADDRESSES, PROCESSES_EACH);
    agree!(FROM_IPV4, FROM_IPV6, FROM_HOST, TO_SERVICE);
    agree!(HAS_PEER, QUARANTINED, NO_IPV6, UNRECORDED, NO_PROCESSES, HAS_STEPS);
    agree!(FLOW_ANSWERED, FLOW_RESET);
    assert_eq!(layout::FLOW_FINISHED, constant("FLOW_FIN_IN") | constant("FLOW_FIN_OUT"));
}

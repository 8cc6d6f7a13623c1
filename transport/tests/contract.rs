//! The simulator and the multiplexer keep the contract that they hold others to.

use transport::sim::{Conditions, Network, Sim};
use transport::{Identity, Mux, contract, contract_tests};

fn opener(network: Network) -> impl FnMut(Identity) -> Sim {
    move |who| network.open(who)
}

fn rough(local: bool) -> Network {
    Network::with(
        1,
        Conditions { capacity: 3, delay: 50, again: 30, refusal: 20, limits: None, local },
    )
}

mod as_shared_memory {
    use super::*;
    contract_tests!(open: opener(rough(true)));
}

mod as_a_network {
    use super::*;
    contract_tests!(open: opener(rough(false)));
}

mod mux_on_its_first_side {
    use super::*;
    contract_tests!(open: {
        let (local, network) = (rough(true), rough(false));
        move |who| Mux::new(Some(local.open(who)), Ok(network.open(who)))
    });
}

mod mux_on_its_second_side {
    use super::*;
    contract_tests!(open: {
        let network = rough(false);
        move |who| Mux::new(Some(rough(true).open(who)), Ok(network.open(who)))
    });
}

#[test]
fn the_simulator_both_makes_and_refuses_copies() {
    let copies = contract::a_copy_moves_the_right_bytes_or_is_refused(opener(rough(false)));
    assert!((1..24).contains(&copies));
}

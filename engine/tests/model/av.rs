//! What the indices of an address vector mean.

use std::net::SocketAddr;

use engine::{AddressVector, Error, Flags, NO_SOURCE, Name};
use platform::Threading;
use transport::sim::Random;
use transport::{Address, Identity};

use crate::cluster::{CONFIG, Cluster, SEND, TestBuffer};

fn address(endpoint: u64) -> Address {
    Address::new(Identity { endpoint, context: 0 })
}

fn socket(port: u64) -> SocketAddr {
    ([127, 0, 0, 1], port as u16).into()
}

#[test]
fn the_vector_agrees_with_a_plain_list() {
    for seed in 0..200 {
        let (av, mut random) = (AddressVector::new(Threading::SHARED, 0), Random::new(seed));
        let mut model: Vec<Option<Name>> = vec![None; 100];
        for _ in 0..100 {
            let (id, index) = (1 + random.up_to(5) as u64, random.up_to(12));
            match random.up_to(4) {
                0 | 1 => {
                    let name = random.pick(&[Name::Native(address(id)), Name::Socket(socket(id))]);
                    let lowest = model.iter().position(Option::is_none).unwrap();
                    assert_eq!(av.insert(name), Ok(lowest as u64));
                    model[lowest] = Some(name);
                }
                2 => assert_eq!(av.remove(index as u64).is_ok(), model[index].take().is_some()),
                // Two sockets lead to each endpoint.
                3 => av.bind_socket(socket(id), address(id.div_ceil(2))).unwrap(),
                _ => {
                    let is_it = |&i: &u64| av.address(i) == Ok(address(id));
                    assert_eq!(
                        av.index_of(id).as_ref().map(is_it),
                        (0..100).find(is_it).map(|_| true)
                    );
                }
            }
            assert_eq!(av.name(index as u64), model[index].ok_or(Error::UnknownAddress));
        }
    }
}

#[test]
fn a_reused_index_leads_to_its_new_peer() {
    let mut cluster = Cluster::calm(CONFIG);
    let (av, message) = (cluster.nodes[0].context.av().clone(), TestBuffer::whole(&[1]));
    cluster.send(0, 1, &message, 0, Flags::SILENT);
    av.remove(1).unwrap();
    assert_eq!(cluster.nodes[0].send(1, &[], 0, 0, SEND, 0), Err(Error::UnknownAddress));
    assert_eq!(av.insert(Name::Native(cluster.nodes[2].context.address())), Ok(1));
    cluster.send(0, 1, &message, 0, Flags::SILENT);
    cluster.settle();
    assert_eq!([1, 2].map(|node| cluster.nodes[node].counter("unexpected")), [1, 1]);
}

#[test]
fn a_message_may_come_before_its_sender_is_inserted() {
    let mut cluster = Cluster::calm(CONFIG);
    let (av, message) = (cluster.nodes[0].context.av().clone(), TestBuffer::whole(&[1]));
    av.remove(1).unwrap();
    (0..2).for_each(|_| cluster.send(1, 0, &message, 0, Flags::SILENT));
    cluster.nodes[0].receive(&message, 0, 0);
    assert_eq!(cluster.wait(0, 1)[0].source, Some(NO_SOURCE));
    av.insert(Name::Native(cluster.nodes[1].context.address())).unwrap();
    cluster.nodes[0].receive(&message, 0, 0);
    assert_eq!(cluster.wait(0, 1)[0].source, Some(1));
}

#[test]
fn a_peer_that_announces_its_socket_needs_no_look_up() {
    let mut cluster = Cluster::calm(CONFIG);
    let (av, name) = (cluster.nodes[0].context.av().clone(), cluster.nodes[1].context.address());
    let index = av.insert(Name::Socket(socket(7))).unwrap();
    assert_eq!(av.address(index), Err(Error::Unresolved));
    cluster.nodes[1].context.announce(socket(7), name);
    cluster.send(1, 0, &TestBuffer::whole(&[]), 0, Flags::SILENT);
    cluster.settle();
    assert_eq!(av.address(index), Ok(name));
}

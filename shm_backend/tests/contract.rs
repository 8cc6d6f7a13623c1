//! Shared memory keeps the contract of every transport.

use shm_backend::Shm;

transport::contract_tests!(|who| Shm::open(who, true).unwrap());

//! The roles that a block can have, and a sum of bytes for each.

use std::ops::{Index, IndexMut};

use whyoom_trace::{open_enum, records};

open_enum! {
    pub enum Role {
        Unknown,
        Parameters,
        OptimizerState,
        SetUp,
        Leaked,
        Gradients,
        Inputs,
        Activations,
        Temporaries,
        Workspaces,
        KvCache,
        Communication,
    }

}

impl Role {
    /// The order of a timeline's series, which thinned traces store. New roles go last.
    pub const ALL: [Role; 12] = [
        Role::Parameters,
        Role::OptimizerState,
        Role::SetUp,
        Role::Leaked,
        Role::Gradients,
        Role::Inputs,
        Role::Activations,
        Role::Temporaries,
        Role::Workspaces,
        Role::KvCache,
        Role::Communication,
        Role::Unknown,
    ];

    /// Its place in [`Role::ALL`].
    #[inline]
    pub fn index(self) -> usize {
        (self as usize + Role::ALL.len() - 1) % Role::ALL.len()
    }

    /// Whether it is kept on purpose for as long as a model is in use.
    pub fn is_state(self) -> bool {
        matches!(
            self,
            Role::Parameters | Role::OptimizerState | Role::Communication | Role::Workspaces
        )
    }

    /// Whether each step makes its own.
    pub fn is_per_step(self) -> bool {
        matches!(self, Role::Inputs | Role::Activations | Role::Temporaries | Role::KvCache)
    }
}

macro_rules! breakdown {
    ($($role:ident: $field:ident),*) => {
        records! {
            /// Bytes by [`Role`].
            #[derive(Copy)]
            pub struct Breakdown {
                $(pub $field: u64,)*
            }
        }

        impl Index<Role> for Breakdown {
            type Output = u64;

            fn index(&self, role: Role) -> &u64 {
                match role { $(Role::$role => &self.$field),* }
            }
        }

        impl IndexMut<Role> for Breakdown {
            fn index_mut(&mut self, role: Role) -> &mut u64 {
                match role { $(Role::$role => &mut self.$field),* }
            }
        }
    };
}

breakdown!(
    Parameters: parameters, OptimizerState: optimizer_state, SetUp: set_up, Leaked: leaked,
    Gradients: gradients, Inputs: inputs, Activations: activations, Temporaries: temporaries,
    Workspaces: workspaces, KvCache: kv_cache, Communication: communication, Unknown: unknown
);

impl Breakdown {
    pub fn total(&self) -> u64 {
        self.parts().iter().map(|&(_, bytes)| bytes).sum()
    }

    pub fn parts(&self) -> [(Role, u64); Role::ALL.len()] {
        Role::ALL.map(|role| (role, self[role]))
    }
}

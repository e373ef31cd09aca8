//! The few calls of LiteRT's C API that run a model on the CPU.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    marker::PhantomData,
    path::Path,
    ptr,
};

use crate::{
    Result,
    error::{ensure, error},
};

type Handle = *mut c_void;

/// The declarations here hold for this major version of the ABI.
const ABI: &str = "1";
const CPU: c_int = 1;
const FLOAT32: i32 = 1;
const LOCK_TO_WRITE: c_int = 1;
const OPTION_ACCELERATORS: c_int = 24;
const OPTION_LOG_SEVERITY: c_int = 25;
const SEVERITY_ERROR: i64 = 3;

/// `LiteRtEnvOption` with an integer value.
#[repr(C)]
struct EnvironmentOption(c_int, Integer);

#[repr(C)]
struct Integer {
    kind: c_int,
    value: i64,
}

/// Room for a `LiteRtRankedTensorType`, of which we read only the first field.
#[repr(C)]
#[derive(Default)]
struct TensorType {
    element: i32,
    layout: [u32; 31],
}

/// Declares the functions, and a method for each that turns its status into a `Result`.
macro_rules! api {
    (
        fallible { $($call:ident = $symbol:literal ($($argument:ident: $ty:ty),*);)* }
        destructors { $($destroy:ident = $destructor:literal;)* }
    ) => {
        struct Api {
            $($call: unsafe extern "C" fn($($ty),*) -> c_int,)*
            $($destroy: unsafe extern "C" fn(Handle),)*
        }

        impl Api {
            unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                Ok(unsafe { Self { $($call: *library.get($symbol)?,)* $($destroy: *library.get($destructor)?,)* } })
            }

            $(unsafe fn $call(&self, $($argument: $ty),*) -> Result<()> {
                let status = unsafe { (self.$call)($($argument),*) };
                ensure!(status == 0, InvalidModel, "LiteRT can't run the model: {} gave status {status}", $symbol);
                Ok(())
            })*
        }
    };
}

api! {
    fallible {
        abi_version = "LiteRtGetRuntimeAbiVersion"(version: *mut *const c_char);
        create_environment = "LiteRtCreateEnvironment"(count: c_int, options: *const EnvironmentOption, out: *mut Handle);
        create_options = "LiteRtCreateOptions"(out: *mut Handle);
        set_accelerators = "LiteRtSetOptionsHardwareAccelerators"(options: Handle, set: c_int);
        create_opaque = "LiteRtCreateOpaqueOptions"(id: *const c_char, data: Handle, free: extern "C" fn(Handle), out: *mut Handle);
        add_opaque = "LiteRtAddOpaqueOptions"(options: Handle, opaque: Handle);
        create_model = "LiteRtCreateModelFromBuffer"(environment: Handle, bytes: *const u8, size: usize, out: *mut Handle);
        compile = "LiteRtCreateCompiledModel"(environment: Handle, model: Handle, options: Handle, out: *mut Handle);
        signature = "LiteRtGetModelSignature"(model: Handle, index: usize, out: *mut Handle);
        input_count = "LiteRtGetNumSignatureInputs"(signature: Handle, out: *mut usize);
        output_count = "LiteRtGetNumSignatureOutputs"(signature: Handle, out: *mut usize);
        input = "LiteRtGetSignatureInputTensorByIndex"(signature: Handle, index: usize, out: *mut Handle);
        output = "LiteRtGetSignatureOutputTensorByIndex"(signature: Handle, index: usize, out: *mut Handle);
        tensor_type = "LiteRtGetRankedTensorType"(tensor: Handle, out: *mut TensorType);
        input_layout = "LiteRtGetCompiledModelInputTensorLayout"(compiled: Handle, signature: usize, index: usize, out: Handle);
        input_needs = "LiteRtGetCompiledModelInputBufferRequirements"(compiled: Handle, signature: usize, index: usize, out: *mut Handle);
        output_needs = "LiteRtGetCompiledModelOutputBufferRequirements"(compiled: Handle, signature: usize, index: usize, out: *mut Handle);
        create_buffer = "LiteRtCreateManagedTensorBufferFromRequirements"(environment: Handle, ty: *const TensorType, needs: Handle, out: *mut Handle);
        buffer_size = "LiteRtGetTensorBufferPackedSize"(buffer: Handle, out: *mut usize);
        lock = "LiteRtLockTensorBuffer"(buffer: Handle, out: *mut Handle, mode: c_int);
        unlock = "LiteRtUnlockTensorBuffer"(buffer: Handle);
        run = "LiteRtRunCompiledModel"(compiled: Handle, signature: usize, inputs: usize, input: *const Handle, outputs: usize, output: *const Handle);
    }
    destructors {
        destroy_environment = "LiteRtDestroyEnvironment";
        destroy_options = "LiteRtDestroyOptions";
        destroy_model = "LiteRtDestroyModel";
        destroy_compiled = "LiteRtDestroyCompiledModel";
        destroy_buffer = "LiteRtDestroyTensorBuffer";
    }
}

/// A handle that we must destroy.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the destructor is the handle's own, and each owner's fields drop before the library that they borrow.
        unsafe { (self.1)(self.0) }
    }
}

/// Calls a function that returns its result through a pointer.
fn out<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut result = T::default();
    call(&mut result).map(|()| result)
}

pub(super) struct LiteRt {
    environment: Owned,
    api: Api,
    /// XNNPACK's options, as TOML.
    cpu_options: CString,
    _library: libloading::Library,
}

/// A model that is ready to run its first signature. Its fields drop in the order that LiteRT needs.
pub(super) struct Session<'a> {
    _buffers: Vec<Owned>,
    compiled: Owned,
    _sources: [Owned; 2],
    inputs: Vec<Handle>,
    outputs: Vec<Handle>,
    api: &'a Api,
    _bytes: PhantomData<&'a [u8]>,
}

impl LiteRt {
    pub fn open(path: &Path, threads: usize) -> Result<Self> {
        ensure!((1..=256).contains(&threads), InvalidSpec, "--threads is from 1 to 256, not {threads}");
        let unusable = |cause: libloading::Error| {
            let cause = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
            let advice = "give the libLiteRt.so of a recent ai-edge-litert wheel";
            error!(InvalidSpec, "can't use {} as LiteRT: {cause}; {advice}", path.display())
        };
        // A bare file name would be sought only on the system's library path.
        let found = path.canonicalize().unwrap_or_else(|_| path.into());
        // SAFETY: the user names this library in order to run it. The version check guards the declarations.
        unsafe {
            let library = libloading::Library::new(&found).map_err(unusable)?;
            let api = Api::find(&library).map_err(unusable)?;
            let version = CStr::from_ptr(out(|version| api.abi_version(version))?).to_string_lossy();
            ensure!(
                version.split('.').next() == Some(ABI),
                InvalidSpec,
                "{} has version {version} of LiteRT's ABI, and kiln knows {ABI}.x",
                path.display()
            );
            let options = [(OPTION_ACCELERATORS, CPU.into()), (OPTION_LOG_SEVERITY, SEVERITY_ERROR)]
                .map(|(tag, value)| EnvironmentOption(tag, Integer { kind: 2, value }));
            let environment = out(|it| api.create_environment(2, options.as_ptr(), it))?;
            Ok(Self {
                environment: Owned(environment, api.destroy_environment),
                api,
                cpu_options: CString::new(format!("num_threads = {threads}\n")).unwrap_or_default(),
                _library: library,
            })
        }
    }

    /// Float inputs get ordinary positive numbers, and others zeros, which are valid as indices.
    pub fn load<'a>(&'a self, model: &'a [u8]) -> Result<Session<'a>> {
        extern "C" fn keep(_: Handle) {}
        let (api, environment) = (&self.api, self.environment.0);
        // SAFETY: every handle comes from the call before it, and the session borrows the bytes that LiteRT points into.
        unsafe {
            let options = Owned(out(|it| api.create_options(it))?, api.destroy_options);
            api.set_accelerators(options.0, CPU)?;
            let toml = self.cpu_options.as_ptr().cast_mut().cast();
            api.add_opaque(options.0, out(|it| api.create_opaque(c"xnnpack".as_ptr(), toml, keep, it))?)?;
            let model =
                Owned(out(|it| api.create_model(environment, model.as_ptr(), model.len(), it))?, api.destroy_model);
            let compiled = Owned(out(|it| api.compile(environment, model.0, options.0, it))?, api.destroy_compiled);
            let signature = out(|it| api.signature(model.0, 0, it))?;

            let create = |ty: &TensorType, needs: Handle| {
                Ok(Owned(out(|it| api.create_buffer(environment, ty, needs, it))?, api.destroy_buffer))
            };
            let mut buffers = Vec::new();
            let input_count = out(|it| api.input_count(signature, it))?;
            for index in 0..input_count {
                let tensor = out(|it| api.input(signature, index, it))?;
                let mut ty = out(|it| api.tensor_type(tensor, it))?;
                api.input_layout(compiled.0, 0, index, ty.layout.as_mut_ptr().cast())?;
                buffers.push(create(&ty, out(|it| api.input_needs(compiled.0, 0, index, it))?)?);
                self.fill(buffers[index].0, ty.element)?;
            }
            for index in 0..out(|it| api.output_count(signature, it))? {
                let tensor = out(|it| api.output(signature, index, it))?;
                let ty = out(|it| api.tensor_type(tensor, it))?;
                buffers.push(create(&ty, out(|it| api.output_needs(compiled.0, 0, index, it))?)?);
            }
            let mut inputs: Vec<Handle> = buffers.iter().map(|buffer| buffer.0).collect();
            let outputs = inputs.split_off(input_count);
            Ok(Session {
                _buffers: buffers,
                compiled,
                _sources: [model, options],
                inputs,
                outputs,
                api,
                _bytes: PhantomData,
            })
        }
    }

    unsafe fn fill(&self, buffer: Handle, element: i32) -> Result<()> {
        // SAFETY: a locked buffer is `size` bytes of aligned host memory.
        unsafe {
            let size = out(|it| self.api.buffer_size(buffer, it))?;
            let data = out(|it| self.api.lock(buffer, it, LOCK_TO_WRITE))?;
            ptr::write_bytes(data.cast::<u8>(), 0, size);
            if element == FLOAT32 {
                let floats = std::slice::from_raw_parts_mut(data.cast::<f32>(), size / 4);
                floats.iter_mut().enumerate().for_each(|(at, x)| *x = 0.1 + (at * 37 % 101) as f32 / 56.0);
            }
            self.api.unlock(buffer)
        }
    }
}

impl Session<'_> {
    pub fn run(&mut self) -> Result<()> {
        let (inputs, outputs) = (&self.inputs, &self.outputs);
        // SAFETY: the buffers were made for this model's signature, in its order.
        unsafe { self.api.run(self.compiled.0, 0, inputs.len(), inputs.as_ptr(), outputs.len(), outputs.as_ptr()) }
    }
}

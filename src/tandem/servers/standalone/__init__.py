"""Code that also runs in vLLM's or SGLang's environment, where Tandem is not installed. It imports none of Tandem."""

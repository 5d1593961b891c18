// The fake payment provider as a process of its own, so that its charges outlive the app.
import { FakeProvider } from './payments/fake-provider.js';

const provider = new FakeProvider();
provider.latency = 3000; // time to kill the app after a charge
console.log(`PROVIDER_URL=${await provider.listen()}`);

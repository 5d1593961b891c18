export { Values as CodecValues } from './values.js';
